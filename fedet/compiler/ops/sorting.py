"""Sorting, and what follows from an order: medians, ranks and membership."""

from typing import Any

import torch
from torch import Tensor

from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.registry import decomposes
from fedet.compiler.ops.scans import doublings


@decomposes(aten.sort.stable)
def _stable_sort(
    x: Tensor, *, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    """Equal elements keep their order, whether or not ``stable`` asks for it.

    ``topk`` leaves them in any order. A second pass sorts by run of equal values, then by position.
    """
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    keys, length = x.transpose(dim, -1), x.shape[dim]
    values, places = (keys.byte() if x.dtype == torch.bool else keys).topk(length, -1, descending)
    before = torch.cat([values[..., :1], values], -1).narrow(-1, 0, length)
    starts = (values != before) & ~(values.isnan() & before.isnan())
    runs = starts.cumsum(-1) * length
    places = (runs + places).topk(length, -1, largest=False).values - runs
    return values.to(x.dtype).transpose(dim, -1), places.transpose(dim, -1)


@decomposes(aten.sort.default)
def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return _stable_sort(x, dim=dim, descending=descending)


def _middle(x: Tensor, dim: int, keepdim: bool, *, skip_nan: bool) -> tuple[Tensor, Tensor]:
    """The lower of two middle elements. NaN sorts last, and unless it is skipped the first wins."""
    if not x.dim():
        return _sort(x)
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skip_nan:
        rank = torch.where(numbers < x.shape[dim], numbers, rank)
    values, places = (part.gather(dim, rank) for part in _sort(x, dim))
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


@decomposes(aten.median.dim)
def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _middle(x, dim, keepdim, skip_nan=False)


@decomposes(aten.nanmedian.dim)
def _nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _middle(x, dim, keepdim, skip_nan=True)


@decomposes(aten.median.default)
def _median(x: Tensor) -> Tensor:
    return _median_along(x.flatten(), 0)[0]


@decomposes(aten.nanmedian.default)
def _nanmedian(x: Tensor) -> Tensor:
    return _nanmedian_along(x.flatten(), 0)[0]


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    edges: Tensor, x: Any, *, out_int32: bool = False, right: bool = False,
    side: str | None = None, sorter: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """A binary search, with the same steps for every value."""
    edges = edges if sorter is None else edges.gather(-1, sorter)
    x, count = x if isinstance(x, Tensor) else torch.full((), x), edges.shape[-1]
    low = torch.zeros_like(x, dtype=torch.int64)
    high = low + count
    for _ in doublings(count + 1):
        middle = (low + high) // 2
        place = middle.clamp(max=count - 1)
        edge = edges.gather(-1, place if edges.dim() > 1 else place.flatten()).view(x.shape)
        goes_up = ~(edge > x if right or side == "right" else edge >= x) & (low < high)
        low, high = torch.where(goes_up, middle + 1, low), torch.where(goes_up, high, middle)
    return low.int() if out_int32 else low


@decomposes(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, members: Tensor, *, invert: bool = False, **_: Any) -> Tensor:
    found = (x.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found
