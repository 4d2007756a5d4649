"""Operators with no rule, passed to ExecuTorch's own kernel as they are."""

from typing import Any

import torch

from fedet.compiler.ir.graph import flatten, substitute
from fedet.compiler.ir.value import Value, pointwise, results_of
from fedet.compiler.ops.registry import Result


def call_kernel(op: Any, outs: list[Result], operands: list[Any], options: dict[str, Any]) -> Any:
    out, graph = outs[0], outs[0].graph
    kinds = (str(argument.type) for argument in op._schema.arguments)
    operands = [
        Value.of(graph.scalar(x, out.dtype if out.dtype != torch.bool else operands[0].dtype))
        if kind == "Tensor" and not isinstance(x, Value)
        else x
        for x, kind in zip(operands, kinds, strict=False)
    ]
    count = sum(isinstance(operand, Value) for operand in flatten((operands, options)))
    tensors_lead = all(isinstance(operand, Value) for operand in operands[:count])
    if torch.Tag.pointwise in op.tags and tensors_lead and count <= len(operands):
        tensors, extra = operands[:count], operands[count:]
        return pointwise(op, *tensors, extra=extra, dtype=out.dtype, **options)
    args, kwargs = substitute((operands, options), Value.dense, Value)
    node = graph.add(op, args, out.shape, out.dtype, kwargs)
    return results_of(node, [(o.shape, o.dtype) for o in outs]) if outs[1:] else Value.of(node)
