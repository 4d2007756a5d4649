"""Cross-entropy on a large head, a chunk of classes at a time, so that no step holds all scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedet.compiler.capture.lineage import Lineage, Step
from fedet.compiler.internals import is_checkpointed, was_written
from fedet.compiler.ir.value import Value

_CHUNK = 2048
_MOVES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "narrow"}
_MOVES |= {"unsqueeze", "permute", "transpose", "swapaxes", "movedim", "getitem", "select", "mT"}
_MOVES |= {"contiguous", "clone", "float", "to", "type_as", "roll", "expand_as"}
_POINTWISE = {"mul", "rmul", "div", "truediv", "tanh"}
"""A temperature or a soft cap. Their other operand must be a number."""
_LOSSES = functional.cross_entropy, functional.nll_loss


@dataclass(frozen=True)
class _Head:
    """Scores of shape (rows, classes), as ``linear(features, weight, bias)`` and then ``steps``."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    steps: tuple[Step, ...]
    key: Any
    """Equal for scores that rank the classes alike."""
    is_normalised: bool
    """Whether a ``log_softmax`` follows, after which ``nll_loss`` is the cross-entropy."""

    def adjusted(self, scores: Tensor) -> Tensor:
        for step in self.steps:
            assert step.call is not None
            scores = step.call(scores)
        return scores


class ChunkedHeads(Lineage):
    """Follows a loss's scores back to a linear layer, and rewrites the pair. It is chosen by shape.

    The backward pass is autograd's, and `recompute_activations` keeps it from holding the chunks.
    """

    def __init__(self, read: Callable[[Tensor], Value]) -> None:
        super().__init__(lambda *_: None)
        self._read = read
        self._predictions: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES and _is_plain(args[1], **kwargs):
            head = self._head(args[0])
            if head and (head.is_normalised or func is functional.cross_entropy):
                return self._cross_entropy(head, args[1], **kwargs)
        elif func is Tensor.argmax and args[1:] == (1,) and self._predictions and not kwargs:
            head = self._head(args[0])
            if head and head.key in self._predictions:
                return self._predictions[head.key].view(args[0].shape[0], *args[0].shape[2:])
        return super().__torch_function__(func, types, args, kwargs)

    def _head(self, scores: Tensor) -> _Head | None:
        """``scores``, whose axis 1 holds the classes, as rows of a head's result."""
        path = [self.step_of(scores)]
        for names in (_MOVES | {"log_softmax"}, _MOVES | _POINTWISE):
            while path[0].name in names and list(path[0].parents) == [0]:
                path.insert(0, path[0].parents[0])
        root, *steps = path
        pointwise = tuple(step for step in steps if step.name in _POINTWISE)
        if (
            root.name not in ("linear", "matmul")
            or len(root.args) < 2
            or root.args[1].dim() != 2
            or root.tensor.shape[-1] <= _CHUNK
            or scores.dim() < 2
            or is_checkpointed()
            or any(was_written(s.tensor) or s.tensor.dtype != torch.float32 for s in path)
            or any(isinstance(arg, Tensor) for step in pointwise for arg in step.args[1:])
        ):
            return None
        if (rows := self._rows(root.tensor, [s for s in steps if s not in pointwise])) is None:
            return None
        features, weight, *rest = root.args
        bias = rest[0] if rest else root.options.get("bias")
        features = features.reshape(-1, features.shape[-1]).index_select(0, rows)
        weight = weight if root.name == "linear" else weight.t()
        key = root, tuple(s for s in pointwise if not _keeps_order(s)), self._read(rows).dense()
        is_normalised = any(step.name == "log_softmax" for step in steps)
        return _Head(features, weight, bias, pointwise, key, is_normalised)

    def _rows(self, result: Tensor, moves: list[Step]) -> Tensor | None:
        """The row of ``result`` behind each row of scores, if ``moves`` leave its rows whole.

        The moves are made again on the numbers of the rows and of the classes. The graph knows
        along which axes a tensor only repeats, so this takes no memory and reads no value.
        """
        *leading, classes = result.shape
        numbers = torch.arange(classes, dtype=torch.float32)
        rows = torch.arange(result.numel() // classes, dtype=torch.float32).view(*leading, 1)
        rows, columns = rows.expand_as(result), numbers.expand_as(result)

        def holds_classes(axis: Any) -> bool:
            found = self._read(columns)
            in_order = isinstance(axis, int) and found.node.base is self._read(numbers).node.base
            is_whole = in_order and found.compact.shape[axis] == classes
            return is_whole and self._read(rows).compact.shape[axis] == 1

        for step in moves:
            assert step.call is not None
            if step.name != "log_softmax":
                rows, columns = step.call(rows), step.call(columns)
            elif not holds_classes(step.args[1] if step.args[1:] else step.options.get("dim")):
                return None
        return rows[:, 0].reshape(-1).long() if holds_classes(1) else None

    def _cross_entropy(
        self,
        head: _Head,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **_: Any,
    ) -> Tensor:
        classes = head.weight.shape[0]
        weight = torch.ones(classes) if weight is None and label_smoothing else weight
        counted = target.reshape(-1) != ignore_index
        labels = torch.where(counted, target.reshape(-1), 0)
        normaliser, summed = self._over_chunks(head, weight if label_smoothing else None)
        own = (head.features * functional.embedding(labels, head.weight)).sum(1)
        own = head.adjusted(own if head.bias is None else own + head.bias.index_select(0, labels))
        shares = counted.float() if weight is None else counted * weight.index_select(0, labels)
        losses = (normaliser - own) * shares
        if label_smoothing and weight is not None:
            spread = (normaliser * weight.sum() - summed) * counted / classes
            losses = (1 - label_smoothing) * losses + label_smoothing * spread
        if reduction == "none":
            return losses.view_as(target)
        if reduction == "sum":
            return losses.sum()
        # As in PyTorch, the mean of no targets is NaN, and its gradient is zero.
        mass = shares.sum()
        return torch.where(mass != 0, losses.sum() / torch.where(mass != 0, mass, 1), torch.nan)

    def _over_chunks(self, head: _Head, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's log of summed exponentials, and the sum of its scores times ``weight``."""
        matrices = head.weight.split(_CHUNK)
        biases = [None] * len(matrices) if head.bias is None else head.bias.split(_CHUNK)
        peaks, sums, places, summed = [], [], [], torch.zeros(())
        for i, (matrix, bias) in enumerate(zip(matrices, biases, strict=True)):
            scores = head.adjusted(functional.linear(head.features, matrix, bias))
            peaks.append(scores.detach().amax(1))
            sums.append((scores - peaks[-1][:, None]).exp().sum(1))
            if weight is not None:
                summed = summed + (scores * weight[i * _CHUNK : (i + 1) * _CHUNK]).sum(1)
            if not torch.is_grad_enabled():
                places.append(scores.argmax(1) + i * _CHUNK)
        stacked = torch.stack(peaks, 1)
        if places:
            best = stacked.argmax(1, keepdim=True)
            self._predictions[head.key] = torch.stack(places, 1).gather(1, best)
        peak = stacked.amax(1)
        return peak + (torch.stack(sums, 1) * (stacked - peak[:, None]).exp()).sum(1).log(), summed


def _keeps_order(step: Step) -> bool:
    return len(step.args) == 2 and not step.options and step.args[1] > 0


def _is_plain(target: Tensor, size_average: Any = None, reduce: Any = None, **_: Any) -> bool:
    """Whether a call of a loss has class numbers, and no deprecated argument."""
    return target.dtype == torch.int64 and size_average is None and reduce is None
