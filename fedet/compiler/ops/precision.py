"""float16 and bfloat16 as PyTorch treats them: computed in float32, and rounded once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fedet.compiler.ir.graph import aten, substitute
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.shapes import cast
from fedet.compiler.precision import HALF

_COPIES = {aten._to_copy, aten.clone, aten.copy, aten.cat, aten.stack, aten._unsafe_view}
_COPIES |= {aten.embedding, aten.index, aten.index_select, aten.gather}


def widened(x: torch.Tensor) -> torch.Tensor:
    """``x`` in float32 if it is a narrower float."""
    return x.float() if x.dtype in HALF else x


def lower_in_float32(
    lowering: Callable[..., Any], outs: list[Any], operands: list[Any], options: dict[str, Any]
) -> Any:
    """``lowering(outs, operands, options)`` as a list, with float32 in place of narrower floats."""
    op = next(filter(None, outs)).op
    computes = not op.is_view and op.overloadpacket not in _COPIES
    wide = outs
    if computes and any(out and out.dtype in HALF for out in outs):
        wide = [out and replace(out, dtype=_wide(out.dtype)) for out in outs]
        arguments = substitute((operands, options), lambda x: cast(x, _wide(x.dtype)), Value)
        operands, options = substitute(arguments, _wide, torch.dtype)
    if (values := lowering(wide, operands, options)) is NotImplemented:
        return values
    values = [values] if isinstance(values, Value) else values
    if wide is outs:
        return values
    return [out and cast(value, out.dtype) for value, out in zip(values, outs, strict=True)]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype
