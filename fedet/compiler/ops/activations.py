"""Activations whose kernels or decompositions are slow. PyTorch's decompositions do the rest."""

import math
from typing import Any

import torch

from fedet.compiler.ir.graph import VIEW, aten
from fedet.compiler.ir.sizes import is_static, largest, numel
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops import native
from fedet.compiler.ops.elementwise import clamp, maximum
from fedet.compiler.ops.masks import greater, is_finite_float32, where
from fedet.compiler.ops.reductions import LONG, total
from fedet.compiler.ops.registry import Result, decomposes, rule
from fedet.compiler.ops.shapes import cast, narrow

_LARGEST = torch.finfo(torch.float32).max
_WORTH_PASSES, _FEW_CLASSES = 4096, 64
_MOST_AXES = 6
"""XNNPACK's limit. Clipping for DP-SGD adds an axis."""
SATURATED = 1000.0
"""Beyond this a sigmoid is 0 or 1. Far beyond, XNNPACK's is NaN."""


def _bounded(x: Value) -> Value:
    """Record that ``x`` is finite although its formula does not show it."""
    x.node.may_be_nonfinite = False
    return x


@rule(aten.relu.default)
def _relu(_: Result, x: Value) -> Value:
    return clamp(x, 0, None)


@rule(aten.threshold_backward.default)
def _threshold_backward(out: Result, grad: Value, x: Value, threshold: float) -> Value:
    return where(greater(x, threshold), grad, 0, out.dtype)


@rule(aten.hardtanh_backward.default)
def _hardtanh_backward(_: Result, grad: Value, x: Value, low: float, high: float) -> Value:
    """The forward pass's result tells as much as ``x`` does, and is kept anyway."""
    if not (is_finite_float32(x) and math.isfinite(low) and math.isfinite(high)):
        return NotImplemented
    return _within(clamp(x, low, high), low, high, grad)


def _within(x: Value, low: float, high: float, grad: Any) -> Value:
    """``grad`` where ``x`` is between the bounds, and 0 elsewhere."""
    return where(greater(pointwise(aten.minimum.default, x - low, high - x), 0), grad, 0)


@rule(aten.hardswish.default)
def _hardswish(_: Result, x: Value) -> Value:
    """ExecuTorch has no kernel for it but XNNPACK's."""
    fits = native.is_activation(x) and is_finite_float32(x) and 0 < x.ndim < _MOST_AXES
    return pointwise(aten.hardswish.default, x) if fits else NotImplemented


@rule(aten.hardswish_backward.default)
def _hardswish_backward(_: Result, grad: Value, x: Value) -> Value:
    """The slope is ``x / 3 + 0.5`` inside, and from either end on 0.5 less far from a half."""
    if not is_finite_float32(x):
        return NotImplemented
    third = clamp(x, -3, 3) / 3
    is_end = pointwise(aten.floor.default, pointwise(aten.abs.default, third))
    return grad * (third - third * is_end * 0.5 + 0.5)


@rule(aten.leaky_relu.default)
def _leaky_relu(_: Result, x: Value, slope: float = 0.01) -> Value:
    return clamp(x, 0, None) + clamp(x, None, 0) * slope


def sigmoid(x: Value) -> Value:
    source = x.node
    while source.op in (VIEW, aten.slice_copy.Tensor):
        source = source.args[0]
    if source.op is not aten.clamp.default or source.args[1:] != (-SATURATED, SATURATED):
        x = clamp(x, -SATURATED, SATURATED)  # XNNPACK fuses it into a sum or a product before it.
    return pointwise(aten.sigmoid.default, x)


@rule(aten.sigmoid.default)
def _plain_sigmoid(out: Result, x: Value) -> Value:
    return sigmoid(cast(x, out.dtype))


@rule(aten.sigmoid_backward.default)
def _sigmoid_backward(_: Result, grad: Value, y: Value) -> Value:
    return grad * ((1 - y) * y)


@rule(aten.tanh_backward.default)
def _tanh_backward(_: Result, grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@decomposes(aten._prelu_kernel.default)
def _prelu(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0) + x.clamp(max=0) * slope


@rule(aten.gelu.default)
def _gelu(_: Result, x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return pointwise(aten.gelu.default, x)
    return x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))


@rule(aten.gelu_backward.default)
def _gelu_backward(out: Result, grad: Value, x: Value, approximate: str = "none") -> Value:
    if approximate != "none" or out.dtype != torch.float32:
        return NotImplemented
    # XNNPACK has no erf, but gelu(x) / x is the normal CDF. The nudge only moves x off zero.
    nudged = x + 1.2345e-30
    cdf = _bounded(pointwise(aten.gelu.default, nudged) / nudged)
    scaled = x * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + scaled * _bounded(pointwise(aten.exp.default, scaled * scaled * -math.pi)))


def _log_softmax_in_passes(x: Value, axis: int) -> Value:
    """ExecuTorch's kernel takes several times as long for an element, and longer for a row."""
    if x.shape[axis] < _FEW_CLASSES:
        order = [axis, *(i for i in x.order if i != axis)]
        x = Value.of(x.dense(order), order)
    peak = x
    while (size := peak.shape[axis]) > 1:
        half = -(-size // 2)
        peak = maximum(narrow(peak, axis, 0, half), narrow(peak, axis, size - half, half))
    x -= peak
    chances = _bounded(pointwise(aten.exp.default, x))
    return x - _bounded(pointwise(aten.log.default, total(chances, [axis])))


@rule(aten._softmax.default, aten._log_softmax.default)
def _softmax(out: Result, x: Value, axis: int, *_: Any) -> Value:
    if not x.ndim or x.dtype != out.dtype:
        return NotImplemented
    axis %= x.ndim
    is_large = numel(x.shape) >= _WORTH_PASSES and is_static((x.shape[axis],))
    if out.op is aten._log_softmax.default and is_large and is_finite_float32(x):
        return _log_softmax_in_passes(x, axis)
    order = [*(i for i in x.order if i != axis), axis]
    node = x.dense(order)
    op = aten._log_softmax.default if out.op is aten._log_softmax.default else aten._softmax.default
    result = Value.of(x.graph.add(op, (node, x.ndim - 1, False), node.shape, x.dtype), order)
    # The kernel's one long sum leaves the probabilities adding up to not quite 1.
    if largest(x.shape[axis]) > LONG and op is aten._softmax.default:
        result /= total(result, [axis])
        result.node.may_be_nonfinite = False  # The divisor is about 1.
    elif largest(x.shape[axis]) > LONG:
        chances = pointwise(aten.exp.default, _bounded(result) if is_finite_float32(x) else result)
        result -= pointwise(aten.log.default, total(chances, [axis]))
    return _bounded(result) if is_finite_float32(x) else result


@rule(aten._safe_softmax.default)
def _safe_softmax(out: Result, x: Value, axis: int, *_: Any) -> Value:
    """Attention's softmax, which gives zeros for a row that is all -inf."""
    if x.dtype != torch.float32:
        return NotImplemented
    if is_finite_float32(x):
        return _softmax(out, x, axis)
    floor = clamp(x, -_LARGEST, None)
    finite = _bounded(clamp(x * 0.5 + _LARGEST, 0, 1))
    return _softmax(out, floor, axis) * finite


@rule(aten._softmax_backward_data.default)
def _softmax_backward(_: Result, grad: Value, y: Value, axis: int, __: Any) -> Value:
    return y * (grad - total(y * grad, [axis]))


@rule(aten._log_softmax_backward_data.default)
def _log_softmax_backward(_: Result, grad: Value, y: Value, axis: int, __: Any) -> Value:
    return grad - _bounded(pointwise(aten.exp.default, y)) * total(grad, [axis])
