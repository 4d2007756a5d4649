"""Arithmetic. XNNPACK has no mixed dtypes and no scalars, so operands become tensors of one."""

from typing import Any

from fedet.compiler.ir.graph import aten, evaluate_array
from fedet.compiler.ir.sizes import numel
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.registry import Result, rule
from fedet.compiler.ops.shapes import cast, full


def clamp(x: Value, low: float | None, high: float | None) -> Value:
    """It goes before any view, so that XNNPACK can fuse it into the product that made ``x``."""
    clamped = pointwise(aten.clamp.default, Value.of(x.node.base), extra=(low, high))
    return Value(x.graph.view(clamped.node, x.node.shape), x.order, x.shape)


def maximum(a: Value, b: Any) -> Value:
    return pointwise(aten.maximum.default, a, b)


def as_number(x: Any) -> Any:
    """The number that all of ``x`` is known to equal, or else ``x``."""
    if isinstance(x, Value) and x.node.known and numel(x.node.shape) == 1:
        return evaluate_array(x.node).item()
    return x


def _operands(out: Result, *operands: Any) -> list[Any]:
    """``operands`` in the result's dtype, with one at least still a tensor."""
    values = [cast(x, out.dtype) if isinstance(x, Value) else x for x in operands]
    numbers = [as_number(value) for value in values]
    if not any(isinstance(number, Value) for number in numbers):
        numbers[0] = full(out.graph, out.shape, numbers[0], out.dtype)
    return numbers


@rule(aten.add.Tensor, aten.add.Scalar)
def _add(out: Result, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = _operands(out, a, b)
    return (a + b * alpha).expand(*out.shape)


@rule(aten.sub.Tensor, aten.sub.Scalar)
def _sub(out: Result, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = _operands(out, a, b)
    return (a - b * alpha).expand(*out.shape)


@rule(aten.rsub.Tensor, aten.rsub.Scalar)
def _rsub(out: Result, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _sub(out, b, a, alpha)


@rule(aten.mul.Tensor, aten.mul.Scalar)
def _mul(out: Result, a: Any, b: Any) -> Value:
    a, b = _operands(out, a, b)
    return (a * b).expand(*out.shape)


@rule(aten.div.Tensor, aten.div.Scalar)
def _div(out: Result, a: Any, b: Any) -> Value:
    a, b = _operands(out, a, b)
    return (a / b).expand(*out.shape)


@rule(aten.reciprocal.default)
def _reciprocal(out: Result, x: Value) -> Value:
    return 1 / cast(x, out.dtype)


@rule(aten.pow.Tensor_Scalar)
def _pow(out: Result, x: Value, exponent: Any) -> Value:
    x = cast(x, out.dtype)
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5):
        return pointwise(aten.sqrt.default if exponent > 0 else aten.rsqrt.default, x)
    return NotImplemented


@rule(aten.hardtanh.default, aten.clamp.default, aten.clamp_min.default)
def _clamp(out: Result, x: Value, low: Any = None, high: Any = None) -> Value:
    if out.op is aten.hardtanh.default:
        low, high = -1 if low is None else low, 1 if high is None else high
        if not out.dtype.is_floating_point:
            low, high = int(low), int(high)
    return clamp(cast(x, out.dtype), low, high)
