"""Average pooling, interpolation and padding modes: linear maps that treat each axis alone.

Their many options need no code here. Running PyTorch's own function on unit impulses shows which
positions each output mixes, and with what weights.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fedet.compiler.internals import real_tensors
from fedet.compiler.ops.precision import widened
from fedet.compiler.ops.registry import replaces

_IMPULSE_FLOATS = 1 << 22

_POOL_RANKS = {
    getattr(functional, f"{kind}avg_pool{rank}d"): rank
    for kind in ("", "adaptive_")
    for rank in (1, 2, 3)
}


@replaces(*_POOL_RANKS)
def _average_pool(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _resample(input, _POOL_RANKS[original], lambda x: original(x, *args, **kwargs))


@replaces(functional.interpolate)
def _interpolate(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _resample(input, input.dim() - 2, lambda x: original(x, *args, **kwargs))


@replaces(functional.pad)
def _pad(
    original: Any, input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None
) -> torch.Tensor:
    if mode == "constant":
        return original(input, pad, mode, value)
    return _resample(input, len(pad) // 2, lambda x: original(x, pad, mode))


def _resample(x: torch.Tensor, rank: int, function: Callable[..., torch.Tensor]) -> torch.Tensor:
    size = [int(length) for length in x.shape[-rank:]]
    with real_tensors():
        response = function(torch.ones(1, 1, *size, dtype=torch.float64))[0, 0].numpy()
        peak = [int(i) for i in np.unravel_index(response.argmax(), response.shape)]
        mixes = [_mix(function, size, axis, peak) for axis in range(rank)]
    dtype, x = x.dtype, widened(x)
    for axis, (index, weights) in enumerate(mixes):
        # Each axis was measured with the other axes' gain at `peak`; only one may keep it.
        x = _apply(x, x.dim() - rank + axis, index, weights / (response.max() if axis else 1))
    return x.to(dtype)


def _mix(
    function: Callable[..., torch.Tensor], size: list[int], axis: int, line: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The (taps, outputs) positions and weights of ``function`` along ``axis``."""
    sources, outputs, weights = [], [], []
    along: Any = (slice(None), *line[:axis], slice(None), *line[axis + 1 :])
    for chunk in torch.arange(size[axis]).split(max(_IMPULSE_FLOATS // math.prod(size), 1)):
        impulses = (chunk[:, None] == torch.arange(size[axis])).double()
        shape = [length if i == axis else 1 for i, length in enumerate(size)]
        matrix = function(impulses.view(1, -1, *shape).expand(1, -1, *size))[0][along].numpy()
        source, output = np.nonzero(matrix)
        sources.append(source + int(chunk[0]))
        outputs.append(output)
        weights.append(matrix[source, output])
    order = np.argsort(np.concatenate(outputs), kind="stable")
    source, output, weight = (np.concatenate(part)[order] for part in (sources, outputs, weights))
    tap = np.arange(len(output)) - np.searchsorted(output, output)
    shape = [tap.max() + 1, matrix.shape[1]]
    # A spare tap has weight 0, and points near its output so that no position collects them all.
    index = np.broadcast_to(np.arange(shape[1]) * size[axis] // shape[1], shape).copy()
    mix = np.zeros(shape)
    index[tap, output], mix[tap, output] = source, weight
    return index, mix


def _apply(x: torch.Tensor, axis: int, index: np.ndarray, weights: np.ndarray) -> torch.Tensor:
    with real_tensors():
        positions = torch.from_numpy(index.reshape(-1))
        trailing = (1,) * (x.dim() - axis - 1)
        factors = torch.from_numpy(weights.reshape(*index.shape, *trailing)).to(x.dtype)
    if not np.array_equal(index.reshape(-1), np.arange(int(x.shape[axis]))):
        x = x.index_select(axis, positions)
    if len(index) == 1 and (weights == 1).all():
        return x
    if not x.is_floating_point():
        raise NotImplementedError("averaging or interpolating integers. Call .float() first")
    x = x.unflatten(axis, index.shape)
    if np.allclose(weights * len(index), 1, rtol=1e-12, atol=0):
        return x.mean(axis)
    return (x * factors).sum(axis)
