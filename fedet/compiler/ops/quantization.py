"""Fake quantisation, for quantisation-aware training. The gradient passes where nothing clips."""

from typing import Any

import torch
from torch import Tensor

from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.registry import decomposes


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def _per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """Multiplies by the float32 reciprocal, as PyTorch does. A division rounds otherwise."""
    scale = scale.float() if isinstance(scale, Tensor) else torch.full((), scale)
    scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * (1 / scale)
    if isinstance(zero, Tensor) and zero.is_floating_point():
        level = (scaled + zero).round()
    else:
        level = scaled.round() + zero
    return ((level.clamp(low, high) - zero) * scale).to(x.dtype), (level >= low) & (level <= high)


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def _with_tensors(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    result, passes = _per_tensor(x, scale.reshape(()), zero.reshape(()).long(), low, high)
    disabled = enabled.reshape(()) == 0
    return torch.where(disabled, x, result), passes | disabled


@decomposes(aten.fake_quantize_per_channel_affine_cachemask.default)
def _per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    shape = [-1 if i == axis % x.dim() else 1 for i in range(x.dim())]
    return _per_tensor(x, scale.view(shape), zero.view(shape), low, high)
