"""Which of the user's layers an operator belongs to, in the forward and the backward pass."""

import bisect
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from fedet.compiler.internals import next_autograd_number


def backward_nodes(loss: Tensor) -> Iterator[Any]:
    """The nodes of autograd's graph behind ``loss``, without its leaves."""
    seen: set[Any] = {None}
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) not in seen and node.next_functions:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


class Layers:
    def __init__(self, model: nn.Module) -> None:
        self._names = {
            module: f"{name or 'the model'} ({type(module).__name__})"
            for name, module in model.named_modules()
        }
        self.current = "the loss"
        self._stack, self._numbers, self._history = [self.current], [0], [self.current]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def follow_backward(self, loss: Tensor) -> None:
        """Autograd numbers its nodes as it makes them, which tells the layer that each is from."""
        for node in backward_nodes(loss):
            layer = self._history[bisect.bisect_right(self._numbers, node._sequence_nr()) - 1]
            node.register_prehook(partial(self._enter_backward, layer))

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._stack.append(self._names[module])
        self._mark()

    def _leave(self, *_: Any) -> None:
        self._stack.pop()
        self._mark()

    def _enter_backward(self, layer: str, _: Any) -> None:
        self.current = f"{layer}, backward"

    def _mark(self) -> None:
        self.current = self._stack[-1]
        self._numbers.append(next_autograd_number())
        self._history.append(self.current)
