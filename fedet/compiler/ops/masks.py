"""Comparisons and selection, which XNNPACK lacks, as arithmetic on zeros and ones.

Arithmetic turns ``inf * 0`` into NaN where a selection would not, so it is used only on tensors
that are known to be finite. The rest go to ExecuTorch's exact, slower kernels.
"""

from dataclasses import replace
from typing import Any

import torch

from fedet.compiler.ir.graph import Node, aten
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.elementwise import as_number, clamp
from fedet.compiler.ops.registry import Result, rule
from fedet.compiler.ops.shapes import cast, full

_GREATER, _NOT = aten.gt.Tensor, aten.logical_not.default
_AND, _OR = aten.logical_and.default, aten.logical_or.default
_ARITHMETIC = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default


def greater(a: Any, b: Any) -> Value:
    return pointwise(_GREATER, a, b, dtype=torch.bool)


def negate(condition: Value) -> Value:
    return pointwise(_NOT, condition)


def is_finite_float32(x: Any) -> bool:
    return not isinstance(x, Value) or (x.dtype == torch.float32 and not x.node.may_be_nonfinite)


def indicator(condition: Value) -> Value:
    """``condition`` as float zeros and ones."""
    return replace(condition, node=_indicator(condition.node))


def _indicator(node: Node) -> Node:
    base = node.base
    operands = [Value.of(operand) for operand in base.operands]
    if base.op is _GREATER and all(map(is_finite_float32, operands)):
        a, b = operands
        result = pointwise(aten.ceil.default, clamp(a - as_number(b), 0, 1))
    elif base.op is _NOT and operands[0].dtype == torch.bool:
        result = 1 - indicator(operands[0])
    elif base.op in (_AND, _OR) and all(x.dtype == torch.bool for x in operands):
        op = aten.minimum.default if base.op is _AND else aten.maximum.default
        result = pointwise(op, *map(indicator, operands))
    else:
        result = cast(Value.of(base), torch.float32)
    return node.graph.view(result.dense(), node.shape)


@rule(aten._to_copy)
def _cast(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    is_mask = (x.dtype, out.dtype) == (torch.bool, torch.float32)
    return (indicator(x) if is_mask else cast(x, out.dtype)).expand(*out.shape)


def where(condition: Value, a: Any, b: Any, dtype: torch.dtype = torch.float32) -> Value:
    """``a`` where ``condition`` holds, and ``b`` elsewhere. Either may be a number."""
    if condition.node.op is _NOT and condition.node.args[0].dtype == torch.bool:
        return where(replace(condition, node=condition.node.args[0]), b, a, dtype)
    if dtype != torch.float32 or not (is_finite_float32(a) and is_finite_float32(b)):
        return _exact(condition, a, b, dtype)
    mask = indicator(condition)
    terms = []
    if isinstance(a, Value) or a != 0:
        terms.append(_exact(condition, a, 0, dtype) if _is_extreme(a) else mask * a)
    if isinstance(b, Value) or b != 0 or not terms:
        terms.append(_exact(condition, 0, b, dtype) if _is_extreme(b) else (1 - mask) * b)
    return sum(terms[1:], terms[0])


def _is_extreme(x: Any) -> bool:
    return isinstance(x, float) and not abs(x) <= torch.finfo(torch.float32).max


def _exact(condition: Value, a: Any, b: Any, dtype: torch.dtype) -> Value:
    a, b = (x if isinstance(x, Value) else full(condition.graph, (), x, dtype) for x in (a, b))
    return pointwise(aten.where.self, condition, a, b)


@rule(aten.where.self)
def _where(out: Result, condition: Value, a: Any, b: Any) -> Value:
    a, b = (as_number(cast(x, out.dtype)) if isinstance(x, Value) else x for x in (a, b))
    squares = any(isinstance(x, Value) and _holds_square(x.node) for x in (a, b))
    select = _exact if squares else where
    return select(cast(condition, torch.bool), a, b, out.dtype).expand(*out.shape)


def _holds_square(node: Node, depth: int = 4) -> bool:
    """Whether ``node`` is close to a square, as in Huber's loss, which overflows long before x."""
    node = node.base
    if node.op not in _ARITHMETIC or not depth:
        return False
    if node.op is aten.mul.Tensor and len({_unscaled(factor) for factor in node.operands}) == 1:
        return True
    return any(_holds_square(operand, depth - 1) for operand in node.operands)


def _unscaled(node: Node) -> Node:
    variables = [operand for operand in node.base.operands if not operand.known]
    is_scaled = node.base.op is aten.mul.Tensor and len(variables) == 1
    return _unscaled(variables[0]) if is_scaled else node.base


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(out: Result, x: Value, mask: Value, fill: Any) -> Value:
    return _where(out, mask, fill, x)


@rule(
    *(
        getattr(op, kind)
        for op in (aten.gt, aten.lt, aten.ge, aten.le)
        for kind in ("Scalar", "Tensor")
    )
)
def _compare(out: Result, a: Value, b: Any) -> Value:
    """Every order comparison of floats that cannot be NaN, in terms of one."""
    if not (is_finite_float32(a) and is_finite_float32(b)) or _is_extreme(b):
        return NotImplemented
    family = out.op.overloadpacket
    result = greater(a, b) if family in (aten.gt, aten.le) else greater(b, a)
    return result if family in (aten.gt, aten.lt) else negate(result)


@rule(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_not.default)
def _logic(out: Result, *operands: Value) -> Value:
    if out.dtype != torch.bool:
        return NotImplemented
    op = {aten.bitwise_and: _AND, aten.bitwise_or: _OR}.get(out.op.overloadpacket, _NOT)
    return pointwise(op, *operands)
