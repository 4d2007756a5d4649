"""Operators with no kernel, or none that is accurate, that are a short formula in others."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedet.compiler.internals import decomposition_table
from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.precision import widened
from fedet.compiler.ops.registry import decomposes, replaces


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


@decomposes(aten.hypot.default)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Divides by the longer side first, so that no square overflows or vanishes."""
    sides = widened(a).abs(), widened(b).abs()
    long, short = torch.maximum(*sides), torch.minimum(*sides)
    length = torch.where((long == 0) | long.isinf(), long, long * (1 + (short / long) ** 2).sqrt())
    return length.to(torch.result_type(a, b))


@decomposes(aten.exp2.default)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, _floats(x))


@decomposes(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The reciprocal of -0.0 is -inf.


@decomposes(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Tensor, sign: Any) -> Tensor:
    if not isinstance(sign, Tensor):
        return _floats(x).abs() * math.copysign(1, sign)
    size = _floats(x.to(torch.result_type(x, sign))).abs()
    return size * (1 - 2 * sign.signbit().to(size.dtype))


@decomposes(aten.fmax.default)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | b.isnan(), a, b)


@decomposes(aten.fmin.default)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | b.isnan(), a, b)


@decomposes(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@decomposes(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """PyTorch's decomposition subtracts a sigmoid from 1, which loses small gradients."""
    is_mean = reduction == 1
    return -target * (-target * x).sigmoid() * grad / (x.numel() if is_mean else 1)


@decomposes(aten.native_group_norm.default)
def _native_group_norm(x: Tensor, *args: Any) -> Any:
    """The kernel takes its sums in float32, even for float64."""
    if x.dtype != torch.float64:
        return NotImplemented
    return decomposition_table[aten.native_group_norm.default](x, *args)


@replaces(torch.cdist)
def _distances(_: Any, x1: Tensor, x2: Tensor, p: float = 2.0, *__: Any, **___: Any) -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@replaces(functional.grid_sample)
def _grid_sample(
    original: Any, input: Tensor, grid: Tensor, mode: str = "bilinear",
    padding_mode: str = "zeros", align_corners: bool | None = None,
) -> Tensor:  # fmt: skip
    """PyTorch's decomposition, applied above autograd because the backward pass has none."""
    if input.dim() != 4:
        return original(input, grid, mode, padding_mode, align_corners)
    modes = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
    options = modes[0].index(mode), modes[1].index(padding_mode), bool(align_corners)
    return decomposition_table[aten.grid_sampler_2d.default](input, grid, *options)
