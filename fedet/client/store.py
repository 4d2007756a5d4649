"""Where a client keeps tensors between rounds."""

from typing import Protocol

from flwr.app import Context

from fedet.wire.arrays import Tensors, from_record, to_record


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


def personal_key(digest: str) -> str:
    return f"{digest}.personal"


def residual_key(digest: str) -> str:
    return f"{digest}.residual"
