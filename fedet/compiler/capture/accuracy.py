"""A classifier's accuracy: the model's own prediction, against the labels that its loss uses.

The loss tells which output holds the scores, and how it lines up with the labels. What the loss
adds to the scores, such as a prior or a margin, is no part of the prediction.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedet.compiler.capture import lineage
from fedet.compiler.capture.lineage import Lineage, Path, Step
from fedet.compiler.ir.graph import INPUT, Node, needed
from fedet.compiler.ir.value import Value
from fedet.compiler.task import Task

_CLASSES = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_THRESHOLDS = {functional.binary_cross_entropy_with_logits: 0, functional.binary_cross_entropy: 0.5}
_USUAL_KEYS = ("logits", "out")
"""What transformers and torchvision call the prediction, beside auxiliary outputs."""


@dataclass(frozen=True)
class Accuracy:
    """How a trace counts accuracy, or why it cannot although the model is a classifier."""

    counts: Node | None = None
    """The hits, and the number of targets."""
    logits: bool = False
    """Whether the prediction is a logit for each target of 0 or 1."""
    doubt: str | None = None
    assumed: tuple[str, int] | None = None
    """An output and its axis of classes, where only their shape says that they are scores."""


class _Comparison(NamedTuple):
    """A call of one of PyTorch's classification losses."""

    scores: Step
    labels: Tensor
    counted: Tensor
    threshold: float | None
    is_soft: bool
    sources: frozenset[str]
    """The inputs that the labels come from."""

    def counts(self, output: Tensor, path: Path) -> Tensor:
        if self.threshold is None:
            scores = lineage.rearranged(output, path)
            predicted = scores.argmax(min(scores.dim() - 1, 1))
        else:
            scores = lineage.unadjusted(output, path, are_logits=not self.threshold)
            predicted = scores > self.threshold
        return _counts(predicted == self.labels, self.counted)


class _Match(NamedTuple):
    """An output, and the way from it to the scores of a comparison."""

    comparison: _Comparison
    name: str
    start: Tensor
    path: Path


class AccuracyFinder:
    """Watches an eval trace through `lineage`. ``read`` finds a tensor in the graph."""

    def __init__(self, task: Task, read: Callable[[Tensor], Value]) -> None:
        self._task, self._read = task, read
        self._found: list[_Comparison] = []
        self.lineage = Lineage(self._observe)

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func not in _CLASSES and func not in _THRESHOLDS:
            return
        scores, targets = args[:2]
        example, sources = self._task.example, self._sources(targets)
        if not sources or not sources <= example.keys():
            return  # The targets are constants, or come from the model, as a teacher's do.
        is_soft = False
        if func in _THRESHOLDS:
            given = [example[name] for name in sources if name.startswith("y")]
            if not given or not all(((y == 0) | (y == 1)).all() for y in given):
                return
            labels = targets > 0.5
            counted = torch.ones_like(labels)
        else:
            is_soft = targets.is_floating_point()
            labels = targets.argmax(min(scores.dim() - 1, 1)) if is_soft else targets
            counted = labels != kwargs.get("ignore_index", -100)
        step = self.lineage.step_of(scores)
        self._found.append(
            _Comparison(step, labels, counted, _THRESHOLDS.get(func), is_soft, sources)
        )

    def find(self, loss: Tensor, outputs: Mapping[str, Tensor], y: Any) -> Accuracy:
        """Add the counting to the graph. ``outputs`` are those of `Task.call`."""
        named = self._task.accuracy_of
        if named is not None and named not in outputs:
            return Accuracy(doubt=f"the model's outputs in eval mode are {list(outputs)}")
        if not self._found:
            return self._by_shape(outputs, y)
        softness = min(found.is_soft for found in self._found)
        comparisons = [found for found in self._found if found.is_soft == softness]
        matches = [match for found in comparisons for match in self._matches(found, outputs)]
        if named is not None:
            own = [match for match in matches if match.name == named] or [
                match._replace(name=named, start=outputs[named])  # One that the loss leaves out.
                for match in matches
                if self._read(match.start).shape == self._read(outputs[named]).shape
            ]
            return self._count(own) if own else self._by_shape(outputs, y)
        if len({found.sources for found in comparisons}) > 1:
            return Accuracy(doubt="the loss has several sets of labels")
        if usual := [match for match in matches if match.name in _USUAL_KEYS]:
            return self._count(usual)
        if len({id(match.comparison) for match in matches}) < len(comparisons):
            return Accuracy(doubt="the loss computes scores that are no output of the model")
        if rivals := self._rivals(matches, loss, outputs):
            return Accuracy(doubt=f"any of the outputs {rivals} could be the prediction")
        return self._count(matches)

    def _matches(self, comparison: _Comparison, outputs: Mapping[str, Tensor]) -> list[_Match]:
        """The outputs behind the scores, or else those that the model made from the scores."""
        steps = {name: self.lineage.step_of(output) for name, output in outputs.items()}
        # `Task.call` gives copies, and the loss got their originals.
        own = {s.parents[0]: (name, s.tensor) for name, s in reversed(steps.items()) if s.parents}
        earlier = {
            before: (name, before.tensor)
            for name, step in reversed(steps.items())
            for before in lineage.ranked_alike(step)
        }
        for roots in (own, earlier):
            if found := lineage.paths(comparison.scores, roots):
                return [_Match(comparison, *roots[root], path) for root, path in found.items()]
        return []

    def _rivals(
        self, matches: list[_Match], loss: Tensor, outputs: Mapping[str, Tensor]
    ) -> list[str]:
        """The outputs that the loss trains and that are shaped like scores, if several are."""
        used = needed([self._read(loss).node])
        shape = self._read(matches[0].start).shape
        names = {self._read(match.start).node.base: match.name for match in matches}
        for name, output in outputs.items():
            value = self._read(output)
            is_trained = any(key.startswith("state ") for key in self._sources(output))
            is_derived = not names.keys().isdisjoint(needed([value.node]))
            if value.shape == shape and value.node.base in used and is_trained and not is_derived:
                names[value.node.base] = name
        return sorted(names.values()) if len(names) > 1 else []

    def _count(self, matches: list[_Match]) -> Accuracy:
        """The counts of one output, which the loss may take in parts, such as time steps."""
        counts, labels = {}, set()
        for comparison, _, start, path in matches:
            part = comparison.counts(start, path)
            counts[self._read(part).dense()] = part
            labels.add(self._read(comparison.labels).dense())
        if len({(match.name, match.comparison.sources) for match in matches}) > 1:
            return Accuracy(doubt="the loss compares it with several sets of labels")
        if len(counts) > len(labels):
            return Accuracy(doubt="one output holds several predictions of the same labels")
        first, *others = counts.values()
        logits = all(match.comparison.threshold == 0 for match in matches)
        return Accuracy(self._read(sum(others, first)).dense(), logits)

    def _by_shape(self, outputs: Mapping[str, Tensor], y: Any) -> Accuracy:
        """For a loss of the user's own: the output that is shaped like ``y``, with classes added.

        Unless the output is named, the loss must use ``y`` as an index into that many classes.
        """
        named = self._task.accuracy_of
        unfit = Accuracy(doubt=named and "it does not hold a score for each class of each label")
        if not isinstance(y, Tensor):
            return unfit
        if named is not None and y.is_floating_point():  # One-hot targets.
            if y.dim() < 2 or self._read(y).shape != self._read(outputs[named]).shape:
                return unfit
            y = y.argmax(1)
        labels = self._read(y)
        classes = labels.graph.extents.get("y")
        matches = [
            (name, axis)
            for name in (outputs if named is None else [named])
            for sizes in [self._read(outputs[name]).shape]
            for axis in range(1, len(sizes))
            if sizes[:axis] + sizes[axis + 1 :] == labels.shape
            and (sizes[axis] == classes or (named and classes is None and sizes[axis] != 1))
        ]
        matches = [match for match in matches if match[0] in _USUAL_KEYS] or matches
        if len(matches) > 1:
            names = sorted({name for name, _ in matches})
            return Accuracy(doubt=f"the loss does not show which axis of {names} holds the scores")
        if not matches:
            return unfit
        name, axis = matches[0]
        counts = self._read(_counts(outputs[name].argmax(axis) == y, y >= 0)).dense()
        return Accuracy(counts, assumed=matches[0] if named is None else None)

    def _sources(self, tensor: Tensor) -> frozenset[str]:
        nodes: set[Node] = needed([self._read(tensor).node])
        keys = {node.args[0] for node in nodes if node.op is INPUT}
        return frozenset(key for key in keys if not key.startswith("noise "))


def _counts(hits: Tensor, counted: Tensor) -> Tensor:
    return torch.stack([(hits & counted).sum(), counted.sum()])
