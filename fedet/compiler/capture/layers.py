"""Which of the user's layers an operator belongs to, in the forward and the backward pass."""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from fedet.compiler.internals import current_autograd_node, next_autograd_number


class Layers:
    def __init__(self, model: nn.Module) -> None:
        self._names = {
            module: f"{name or 'the model'} ({type(module).__name__})"
            for name, module in model.named_modules()
        }
        self._stack = ["the loss"]
        self._numbers, self._history = [0], ["the loss"]

    @property
    def current(self) -> str:
        if (node := current_autograd_node()) is None:
            return self._stack[-1]
        return (
            self._history[bisect.bisect_right(self._numbers, node._sequence_nr()) - 1]
            + ", backward"
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._stack.append(self._names[module])
        self._mark()

    def _leave(self, *_: Any) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._numbers.append(next_autograd_number())
        self._history.append(self._stack[-1])
