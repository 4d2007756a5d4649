"""Running sums, products and extremes along an axis."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fedet.compiler.internals import at_largest_batch
from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.registry import decomposes, replaces


def doublings(length: Any) -> Iterator[int]:
    """1, 2, 4 and so on, below ``length``. One sequence serves every batch size."""
    return (1 << power for power in range((at_largest_batch(length) - 1).bit_length()))


def shifted(x: Tensor, dim: int, by: int, fill: Any) -> Tensor:
    """``x`` moved ``by`` places towards the end of ``dim``, with ``fill`` coming in."""
    shape = list(x.shape)
    shape[dim] = by
    return torch.cat([x.new_full(shape, fill), x], dim).narrow(dim, 0, x.shape[dim])


def _scan(combine: Callable[..., Tensor], x: Tensor, dim: int, neutral: Any) -> Tensor:
    """Each pass doubles the run of elements that a place has combined."""
    for run in doublings(x.shape[dim] if x.dim() else 1):
        x = combine(shifted(x, dim, run, neutral), x)
    return x.clone()


@decomposes(aten.cumsum.default)
def _running_sum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    """PyTorch keeps the sum in float64, and ExecuTorch in the result's dtype."""
    dtype = dtype or x.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    return x.to(dtype).double().cumsum(dim).to(dtype)


@replaces(torch.cumprod, torch.Tensor.cumprod)
def _running_product(_: Any, input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    factors = input.to(dtype)
    if dtype.is_floating_point:  # A run of factors may overflow where no prefix does.
        factors = factors.double()
    return _scan(torch.mul, factors, dim, 1).to(dtype)


@decomposes(aten.cumprod.default)
def _running_product_within(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """For the calls that PyTorch's own operators make."""
    return _running_product(None, x, dim, dtype)


@replaces(torch.prod, torch.Tensor.prod)
def _product(
    _: Any, input: Tensor, dim: int | None = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if dim is None or not input.dim():
        input, dim, keepdim = input.flatten(), 0, False
    last = _running_product(None, input, dim, **options).select(dim, -1)
    return last.unsqueeze(dim) if keepdim else last


@decomposes(aten.logcumsumexp.default)
def _running_logsumexp(x: Tensor, dim: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return _scan(torch.logaddexp, wide, dim, -math.inf).to(x.dtype)


def _running_extreme(x: Tensor, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The last of equal extremes gives the index, and NaN beats every number."""
    keys = x if x.is_floating_point() else x.long()
    low, high = (-math.inf, math.inf) if x.is_floating_point() else (-(2**63), 2**63 - 1)
    values = _scan(torch.maximum if largest else torch.minimum, keys, dim, low if largest else high)
    places = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
    places = torch.where((keys == values) | keys.isnan(), places, 0)
    return values.to(x.dtype), _scan(torch.maximum, places, dim, 0)


@decomposes(aten.cummax.default)
def _running_maximum(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, largest=True)


@decomposes(aten.cummin.default)
def _running_minimum(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, largest=False)
