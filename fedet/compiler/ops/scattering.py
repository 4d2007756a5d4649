"""Writes at given positions. ExecuTorch can only add there, or overwrite in order."""

from typing import Any

import torch
from torch import Tensor

from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.registry import decomposes, replaces
from fedet.compiler.ops.scans import doublings, shifted


def _along(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """A list of positions on ``dim``, as the index of a scatter of ``like``."""
    shape = [-1 if axis == dim % like.dim() else 1 for axis in range(like.dim())]
    return index.long().reshape(shape).expand(like.shape)


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    base: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not (base.dim() and index.dim() and src.dim()):
        parts = base.flatten(), 0, index.flatten(), src.flatten()
        return _scatter_reduce(*parts, reduce, include_self=include_self).view(base.shape)
    index = index.long()
    for axis, length in enumerate(index.shape):
        src = src.narrow(axis, 0, length)
    if reduce in ("sum", "mean"):
        result = (base if include_self else base.scatter(dim, index, 0)).scatter_add(
            dim, index, src
        )
        if reduce == "sum":
            return result
        counts = torch.full_like(base, int(include_self), dtype=torch.int64)
        counts = counts.scatter_add(dim, index, torch.ones_like(index)).clamp(min=1)
        return result / counts if base.is_floating_point() else (result // counts).to(base.dtype)
    if reduce == "prod":
        index, factors = _running_products(dim, index, src)
        return base.scatter(
            dim, index, factors * base.gather(dim, index) if include_self else factors
        )
    if include_self:
        src = (torch.maximum if reduce == "amax" else torch.minimum)(src, base.gather(dim, index))
    # The last write to a place stays, so write the winners last. NaN sorts after every number.
    keys = src if src.is_floating_point() else src.long()
    if reduce == "amin":
        keys = -keys if src.is_floating_point() else ~keys
    order = keys.topk(index.shape[dim], dim, largest=False).indices
    return base.scatter(dim, index.gather(dim, order), src.gather(dim, order))


def _running_products(dim: int, index: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """``index`` in order, and the product so far of the elements that go to each place."""
    index, order = index.topk(index.shape[dim], dim)
    factors = src.gather(dim, order).to(torch.float64 if src.is_floating_point() else torch.int64)
    for run in doublings(index.shape[dim]):
        same = index == shifted(index, dim, run, -1)
        factors = torch.where(same, factors * shifted(factors, dim, run, 1), factors)
    return index, factors.to(src.dtype)


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with(base: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str) -> Tensor:
    src = src if isinstance(src, Tensor) else base.new_full(index.shape, src)
    return _scatter_reduce(base, dim, index, src, "sum" if reduce == "add" else "prod")


@decomposes(aten.index_reduce.default)
def _index_reduce(
    base: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **options: Any
) -> Tensor:
    index = _along(index, dim, src) if src.dim() else index
    return _scatter_reduce(base, dim, index, src, reduce, **options)


@replaces(torch.index_fill, torch.Tensor.index_fill)
def _index_fill(_: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """The original's backward pass looks for the distinct indices."""
    x = torch.atleast_1d(input)
    chosen = x.new_zeros(x.shape[dim], dtype=torch.bool)
    chosen = chosen.index_put([index.flatten()], chosen.new_ones(()))
    return x.masked_fill(_along(chosen, dim, x).bool(), value).view(input.shape)


@decomposes(aten.put.default)
def _put(base: Tensor, index: Tensor, src: Tensor, accumulate: bool = False) -> Tensor:
    flat = base.flatten().index_put([index.flatten()], src.flatten(), accumulate)
    return flat.view(base.shape)


@decomposes(aten.masked_scatter_backward.default)
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Any) -> Tensor:
    mask, zeros = mask.expand(grad.shape).flatten(), grad.new_zeros(shape).flatten()
    places = (mask.cumsum(0) - 1).clamp(min=0)
    return zeros.scatter_add(0, places, torch.where(mask, grad.flatten(), 0)).view(shape)


@decomposes(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Any:
    """``minlength`` bins. A value past the last is an error, since the shape cannot grow."""
    if minlength == 0:
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).scatter_add(0, x.long(), weights)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(
    base: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """Row ``i`` of the matrix takes its element of ``src``, in the column on the diagonal."""
    x = base.movedim((dim1, dim2), (-2, -1))
    rows, columns = torch.arange(x.shape[-2]), torch.arange(x.shape[-1])
    padded = torch.cat([src.new_zeros(*src.shape[:-1], max(-offset, 0)), src, x[..., 0]], -1)
    by_row = padded.narrow(-1, 0, x.shape[-2]).unsqueeze(-1)
    return torch.where(rows[:, None] + offset == columns, by_row, x).movedim((-2, -1), (dim1, dim2))
