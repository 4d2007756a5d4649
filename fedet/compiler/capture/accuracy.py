"""A classifier's accuracy, counted on the very scores and targets that its loss compares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedet.compiler.ir.graph import INPUT, Node, needed
from fedet.compiler.ir.value import Value

_CLASSES = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_THRESHOLDS = {functional.binary_cross_entropy_with_logits: 0, functional.binary_cross_entropy: 0.5}


class _Comparison(NamedTuple):
    is_soft: bool
    sources: frozenset[str]
    """The inputs that the targets come from."""
    scores: Node
    counts: Tensor


class Accuracy:
    """Watches the torch functions of an eval trace. ``read`` finds a tensor in the graph."""

    def __init__(self, read: Callable[[Tensor], Value], example: dict[str, Tensor]) -> None:
        self._read, self._example = read, example
        self._found: list[_Comparison] = []

    def observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func not in _CLASSES and func not in _THRESHOLDS:
            return
        scores, targets = args[:2]
        sources = self._sources(targets)
        if not sources or not sources <= self._example.keys():
            return  # The targets are constants, or come from the model, as a teacher's do.
        if any(name.startswith("y") for name in self._sources(scores)):
            return  # A margin has been taken off the right class.
        note = partial(_Comparison, sources=sources, scores=self._read(scores).node)
        if func in _THRESHOLDS:
            given = [self._example[name] for name in sources if name.startswith("y")]
            if given and all(((y == 0) | (y == 1)).all() for y in given):
                hits = (scores > _THRESHOLDS[func]) == (targets > 0.5)
                self._found.append(note(False, counts=_counts(hits, torch.ones_like(hits))))
            return
        axis, is_soft = min(scores.dim() - 1, 1), targets.is_floating_point()
        classes = targets.argmax(axis) if is_soft else targets
        counted = classes != kwargs.get("ignore_index", -100)
        self._found.append(note(is_soft, counts=_counts(scores.argmax(axis) == classes, counted)))

    def counts(self, outputs: Sequence[Tensor], y: Any, classes: int | None) -> Tensor | None:
        """How many targets were hit and how many count, or None if that has no one meaning.

        A loss of the user's own shows no scores. If it uses ``y`` as an index below ``classes``,
        and just one axis of one output has that length, those are taken.
        """
        if self._found:
            softness = min(found.is_soft for found in self._found)
            best = [found for found in self._found if found.is_soft == softness]
            if len({found.sources for found in best}) > 1:
                return None
            # Of several heads on one target, the one behind the first output is the main one.
            nodes = [self._read(output).node.base for output in outputs]
            return max(best, key=lambda b: [*map(needed([b.scores]).__contains__, nodes)]).counts
        if classes is None or not isinstance(y, Tensor):
            return None
        shape = self._read(y).shape
        matches = [
            (output, axis)
            for output, sizes in ((output, self._read(output).shape) for output in outputs)
            for axis in range(1, len(sizes))
            if sizes[axis] == classes and sizes[:axis] + sizes[axis + 1 :] == shape
        ]
        if len(matches) != 1:
            return None
        return _counts(matches[0][0].argmax(matches[0][1]) == y, y >= 0)

    def _sources(self, tensor: Tensor) -> frozenset[str]:
        nodes: set[Node] = needed([self._read(tensor).node])
        keys = {node.args[0] for node in nodes if node.op is INPUT}
        return frozenset(key for key in keys if not key.startswith("noise "))


def _counts(hits: Tensor, counted: Tensor) -> Tensor:
    return torch.stack([(hits & counted).sum(), counted.sum()])
