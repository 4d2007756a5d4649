"""XNNPACK's own layers, for frozen weights in training and for all in an inference program.

They pack their weights once, at load, and keep the channels last. Each function here gives None
for a call that it does not take.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedet.compiler.ir.graph import CONVOLUTION, MAX_POOL
from fedet.compiler.ir.sizes import Shape, is_static, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.indexing import take
from fedet.compiler.ops.windows import per_axis

_CHANNELS_LAST = (0, 2, 3, 1)


def is_weight(value: Value) -> bool:
    return value.node.known and is_static(value.shape)


def is_activation(x: Value) -> bool:
    return x.graph.delegates and x.dtype == torch.float32 and not x.node.known and 0 not in x.shape


def packs(weight: Value, result: Shape) -> bool:
    """Whether to hold a copy of a frozen ``weight``. A small one costs less than its patches."""
    is_worth_it = weight.graph.packs or 2 * numel(weight.shape) <= numel(result)
    return weight.graph.delegates and is_weight(weight) and is_worth_it


def convolution(
    shape: Shape, x: Value, weight: Value, bias: Value | None, *options: Any
) -> Value | None:
    """Takes the result's shape, and then the arguments of ``aten.convolution``."""
    rank = x.ndim - 2
    pairs = zip(per_axis(options[4], rank), per_axis(options[0], rank), strict=True)
    is_plain = rank <= 2 and all(more < step for more, step in pairs) and is_static(x.shape[1:])
    if not (is_plain and is_activation(x) and packs(weight, shape)):
        return None
    if bias and not is_weight(bias):
        y = convolution(shape, x, weight, None, *options)
        return y and y + bias.reshape(bias.shape[0], *(1,) * rank)
    return layer_of(shape, x, weight, bias, *options)


def layer_of(shape: Shape, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """The same, for a call that XNNPACK is known to take."""
    stride, padding, dilation, transposed, output_padding, groups = options
    rank, graph = x.ndim - 2, x.graph
    window = _in_2d(stride, rank, 1), _in_2d(padding, rank, 0), _in_2d(dilation, rank, 1)
    extra = _in_2d(output_padding, rank, 0) if transposed else None
    kernel = _as_image(_swapped(weight, groups) if transposed else weight).dense(_CHANNELS_LAST)
    row = bias and graph.packed(bias.dense())
    return _layer(shape, CONVOLUTION, x, graph.packed(kernel), row, *window, groups, extra)


def input_gradient(shape: Shape, grad: Value, weight: Value, *options: Any) -> Value | None:
    """That of a convolution of stride 1 is one too, with the kernel reversed."""
    stride, padding, dilation = (per_axis(option, grad.ndim - 2) for option in options[:3])
    rest = [d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)]
    if options[3] or set(stride) != {1} or min(rest) < 0 or not packs(weight, shape):
        return None
    kernel, taps = _swapped(weight, options[5]), numel(weight.shape[2:])
    flipped = take(kernel.reshape(*kernel.shape[:2], taps), 2, np.arange(taps)[::-1])
    return convolution(
        shape, grad, flipped.reshape(*kernel.shape), None, stride, rest, dilation, *options[3:6]
    )


def max_pool(shape: Shape, x: Value, *options: Any) -> Value | None:
    """For windows that overlap, which would be fetched several times. XNNPACK drops NaN."""
    defaults: tuple[Any, ...] = (None, None, 0, 1, False)
    kernel, stride, padding, dilation, ceil_mode = (*options, *defaults[len(options) :])
    kernel, stride = per_axis(kernel, 2), per_axis(stride or kernel, 2)
    covers = max(kernel) > 1 and all(s <= k for s, k in zip(stride, kernel, strict=True))
    is_plain = covers and per_axis(dilation, 2) == [1, 1] and not ceil_mode and x.ndim == 4
    if not (is_plain and is_activation(x) and x.is_laid_out(_CHANNELS_LAST)):
        return None
    window = kernel, stride, per_axis(padding, 2)
    return None if x.node.may_be_nonfinite else _layer(shape, MAX_POOL, x, *window)


def _swapped(weight: Value, groups: int) -> Value:
    """``weight`` with its first two axes exchanged within each group."""
    first, second, *size = weight.shape
    weight = weight.reshape(groups, first // groups, second, *size).transpose(1, 2)
    return weight.reshape(groups * second, first // groups, *size)


def _as_image(x: Value) -> Value:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], 1, x.shape[2])


def _in_2d(option: Sequence[int] | int, rank: int, neutral: int) -> list[int]:
    return [neutral] * (2 - rank) + per_axis(option, rank)


def _layer(result: Shape, op: str, x: Value, *args: Any) -> Value:
    rows, channels, *space = result
    shape = (rows, *_in_2d(space, len(space), 1), channels)
    node = x.graph.add(op, (_as_image(x).dense(_CHANNELS_LAST), *args), shape, x.dtype)
    return Value.of(node, _CHANNELS_LAST).reshape(*result)
