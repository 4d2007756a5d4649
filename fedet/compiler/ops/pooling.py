"""Max-pooling, plain and adaptive. As in PyTorch, the first of equal maxima wins."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fedet.compiler.internals import was_written
from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.sizes import Shape, largest, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import native
from fedet.compiler.ops.elementwise import maximum
from fedet.compiler.ops.indexing import spread, table, take
from fedet.compiler.ops.layout import Layout, fastest, from_planes, per_element
from fedet.compiler.ops.masks import greater, is_finite_float32, where
from fedet.compiler.ops.registry import Result, replaces, rule
from fedet.compiler.ops.shapes import cast, concat
from fedet.compiler.ops.windows import combine, sliding

_BEFORE_RELU = "_fedet_before_relu"


@replaces(functional.relu, torch.relu, torch.Tensor.relu, torch.relu_, torch.Tensor.relu_)
def _remember_input(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    before, after = input.clone(), original(input, *args, **kwargs)
    setattr(after, _BEFORE_RELU, (before, after._version, after.requires_grad))
    return after


@replaces(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)
def _pool_before_relu(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The two commute, gradients included, and after pooling the ReLU has less to do."""
    before, version, had_gradient = getattr(input, _BEFORE_RELU, (None, 0, False))
    if before is None or was_written(input, version) or had_gradient != input.requires_grad:
        return original(input, *args, **kwargs)
    return original(before, *args, **kwargs).relu()


def _rank(out: Result) -> int:
    return 3 if "3d" in out.op.__name__ else 2


def _layout(x: Value, rank: int) -> Layout:
    """Each position is fetched twice: into a window, and for its gradient."""
    x = x.with_rank(rank + 2)
    runs = [largest(size) for size in x.shape[:2]]
    return fastest(x, lambda layout: 2 * numel(x.shape) * per_element(runs[layout.channels_last]))


def _windows(out: Result, x: Shape, y: Shape, options: tuple[Any, ...]) -> np.ndarray:
    """Each window's positions in order, the last repeated in place of any padding."""
    size, count = x[-_rank(out) :], y[-_rank(out) :]
    if "adaptive" in out.op.__name__:
        positions = combine([*map(_adaptive, size, count)], size)
    else:
        defaults: tuple[Any, ...] = (None, None, 0, 1)
        kernel, stride, padding, dilation = (*options, *defaults[len(options) :])[:4]
        positions = sliding(size, count, kernel, stride or kernel, padding, dilation)
    positions = np.take_along_axis(positions, np.argsort(positions < 0, 0, kind="stable"), 0)
    return np.maximum.accumulate(positions, 0)[: (positions >= 0).sum(0).max()]


def _adaptive(size: int, count: int) -> np.ndarray:
    start, end = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    positions = start + np.arange((end - start).max())[:, None]
    return np.where(positions < end, positions, -1)


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _max_pool(out: Result, x: Value, *options: Any) -> tuple[Value, Value]:
    positions = _windows(out, x.shape, out.shape, options)
    planes = _layout(x, _rank(out)).planes(x, _rank(out))
    taps = [take(planes, 1, row) for row in positions]
    peak = functools.reduce(maximum, taps)
    index = table(out.graph, positions[-1, :, None] * 1.0)
    for tap, row in zip(taps[-2::-1], positions[-2::-1], strict=True):
        index = where(greater(peak, tap), index, table(out.graph, row[:, None] * 1.0))
    index = cast(index.expand(*peak.shape), torch.int64)
    is_plain = out.op is aten.max_pool2d_with_indices.default
    peaks = native.max_pool(out.shape, x, *options) if is_plain else None
    return peaks or from_planes(peak, out.shape), from_planes(index, out.shape)


@rule(aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
@rule(aten.adaptive_max_pool2d_backward.default, aten.adaptive_max_pool3d_backward.default)
def _max_pool_backward(out: Result, grad: Value, x: Value, *options: Any) -> Value:
    positions, layout = _windows(out, x.shape, grad.shape, options), _layout(x, _rank(out))
    planes = layout.planes(x, _rank(out))
    taps = [take(planes, 1, row) for row in positions]
    peak, rest, shares = functools.reduce(maximum, taps), layout.planes(grad, _rank(out)), []
    for tap in taps[:-1]:
        passed = where(greater(peak, tap), rest, 0, out.dtype)
        taken = (
            rest - passed
            if is_finite_float32(rest)
            else where(greater(peak, tap), 0, rest, out.dtype)
        )
        shares.append(taken)
        rest = passed
    size = math.prod(x.shape[-_rank(out) :])
    return from_planes(spread(concat([*shares, rest], 1), 1, positions.reshape(-1), size), x.shape)
