"""Where a client keeps tensors between rounds."""

import inspect
from typing import Protocol, runtime_checkable

from flwr.app import Context
from flwr.clientapp import ClientApp

from fedet.aliases import Tensors
from fedet.wire.arrays import from_record, to_record


@runtime_checkable
class Store(Protocol):
    """One client's named sets of tensors. A dict is a store that lasts as long as the process.

    Keys are a program's digest and a fixed word, such as `3fa1….personal`.
    """

    def get(self, key: str, /) -> Tensors | None: ...

    def __setitem__(self, key: str, tensors: Tensors, /) -> None: ...


class ContextStore:
    """A store in Flower's `context.state`, which belongs to one node and lasts for one run."""

    PREFIX = "fedet."

    def __init__(self, context: Context) -> None:
        self._state = context.state

    def get(self, key: str, /) -> Tensors | None:
        record = self._state.array_records.get(self.PREFIX + key)
        return None if record is None else from_record(record)

    def __setitem__(self, key: str, tensors: Tensors, /) -> None:
        self._state[self.PREFIX + key] = to_record(tensors)


def serving_context() -> Context | None:
    """The context of the `ClientApp` that is answering a message in this thread, if one is.

    A stock app builds a new client for each message and hands it no context, so the call stack
    is the only way from a client to its node's state.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not ClientApp.__call__.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["context"]


def personal_key(digest: str) -> str:
    return f"{digest}.personal"


def residual_key(digest: str) -> str:
    return f"{digest}.residual"
