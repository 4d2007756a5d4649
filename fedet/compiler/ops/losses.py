"""Cross-entropy's last step, and losses that check their input. PyTorch decomposes the rest."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.elementwise import clamp
from fedet.compiler.ops.indexing import note_limit, one_hot, take
from fedet.compiler.ops.masks import indicator, where
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import Result, replaces, rule
from fedet.compiler.ops.shapes import cast

_NONE, _MEAN = 0, 1


@replaces(functional.cross_entropy, functional.nll_loss)
def _squeezed_row(original: Any, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Eager takes the scores of one row with no batch axis beside its label with one."""
    if input.dim() == target.dim() == 1 and not target.is_floating_point():
        target = target.squeeze(0)
    return original(input, target, **options)


@replaces(functional.binary_cross_entropy)
def _checked_probabilities(original: Any, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Eager refuses values outside [0, 1], and a trace of it does not."""
    outside = (input < 0) | (input > 1) | (target < 0) | (target > 1)
    return _unless(outside, original(input, target, **options))


@replaces(functional.gaussian_nll_loss)
def _gaussian(
    _: Any, input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """The original reads the variances in Python, to refuse negative ones."""
    var = torch.as_tensor(var, dtype=input.dtype)
    var = var.unsqueeze(-1) if 0 < var.dim() < input.dim() else var
    negative, var = var < 0, var + (var.clamp(min=eps) - var).detach()
    loss = 0.5 * (var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi))
    loss = _unless(negative, loss)
    return loss if reduction == "none" else getattr(loss, reduction)()


def _unless(wrong: Tensor, result: Tensor) -> Tensor:
    """``result``, or an error from the program: it looks past the end of a table."""
    return result * result.new_ones(1).index_select(0, wrong.any().long().view(1)).view(())


def _rows(x: Value) -> Value:
    """Scores as (targets, classes)."""
    x = x.with_rank(2)
    x = x.permute(0, *range(2, x.ndim), 1)
    return x.reshape(x.shape[0] * (x.shape[1] * x.shape[2] if x.ndim == 4 else 1), x.shape[-1])


def _targets(target: Value, count: int, weight: Value | None, ignore: int) -> tuple[Value, ...]:
    """Whether each target counts, its class (0 if it does not), and its weight."""
    target = cast(target, torch.int64).reshape(count)
    counts = pointwise(aten.ne.Scalar, target, extra=(ignore,), dtype=torch.bool)
    classes = where(counts, target, 0, torch.int64)
    weights = indicator(counts)
    return counts, classes, weights if weight is None else weights * take(weight, 0, classes)


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    out: Result, x: Value, target: Value, weight: Value | None, reduction: int, ignore: int
) -> tuple[Value, Value]:
    if x.dtype != torch.float32:
        return NotImplemented
    x = _rows(x)
    count = x.shape[0]
    note_limit(target, x.shape[1], ignore)
    counts, classes, weights = _targets(target, count, weight, ignore)
    # The gather also refuses a class that is out of range.
    args = (x.dense(), 1, classes.reshape(count, 1).dense())
    picked = Value.of(x.graph.add(aten.gather.default, args, (count, 1), x.dtype)).reshape(count)
    losses, mass = -where(counts, picked, 0) * weights, total(weights, [0])
    if reduction != _NONE:
        losses = total(losses, [0]) / (mass if reduction == _MEAN else 1)
    return losses.reshape(*out.shape), mass.reshape()


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    _: Result, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int,
    ignore: int, mass: Value,
) -> Value:  # fmt: skip
    if x.dtype != torch.float32:
        return NotImplemented
    count, width = _rows(x).shape
    _counts, classes, weights = _targets(target, count, weight, ignore)
    scale = grad.reshape(count) if reduction == _NONE else grad
    # Where every target is ignored the mean is 0 / 0, but PyTorch's gradient is zero.
    if weight is None:
        mass = clamp(mass, 1, None)
    else:
        mass = where(pointwise(aten.ne.Scalar, mass, extra=(0,), dtype=torch.bool), mass, 1)
    scale = -weights * (scale / mass if reduction == _MEAN else scale)
    rows = (one_hot(classes, width) * scale.reshape(count, 1)).reshape(*target.shape, width)
    return rows.permute(0, 3, 1, 2) if x.ndim == 4 else rows
