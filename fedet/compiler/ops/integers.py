"""Integer arithmetic as PyTorch has it.

ExecuTorch's kernels take C's sign for a remainder, shift by the count modulo the width, and send
whole numbers through floats, which drops their low bits. Its floor division is exact.
"""

from typing import Any

import torch
from torch import Tensor

from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.registry import decomposes


def _integers(a: Any, b: Any) -> tuple[Tensor, Tensor] | None:
    """Both operands as tensors of the result's dtype, if that is an integer one."""
    numbers = {torch.SymInt: 1, torch.SymFloat: 1.0}
    dtype = torch.result_type(numbers.get(type(a), a), numbers.get(type(b), b))
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return None
    a, b = (x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.int64) for x in (a, b))
    return a.to(dtype), b.to(dtype)


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    floor = a // b
    return floor + ((floor * b != a) & (floor < 0))


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: Any, b: Any) -> Any:
    if not (pair := _integers(a, b)):
        return NotImplemented
    a, b = pair
    return a - a // b * b


@decomposes(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(a: Any, b: Any) -> Any:
    if not (pair := _integers(a, b)):
        return NotImplemented
    a, b = pair
    return a - _truncated(a, b) * b


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_division(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    if not (pair := _integers(a, b)):
        return NotImplemented
    return _truncated(*pair) if rounding_mode == "trunc" else pair[0] // pair[1]


@decomposes(aten.ceil.default, aten.floor.default, aten.trunc.default, aten.round.default)
def _already_whole(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


@decomposes(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(base: Any, exponent: Any) -> Any:
    """One squaring for each bit of the exponent. A negative one leaves only 1 and -1."""
    if not (pair := _integers(base, exponent)):
        return NotImplemented
    (square, bits), result = pair, torch.ones_like(pair[0])
    if type(exponent) is int and exponent >= 0:
        for bit in reversed(f"{exponent:b}"):
            result, square = result * square if bit == "1" else result, square * square
        return result
    for place in range(torch.iinfo(bits.dtype).max.bit_length()):
        result = torch.where(bits & (1 << place) != 0, result * square, result)
        square = square * square
    return torch.where((bits < 0) & (pair[0].abs() != 1), 0, result)


def _shift(op: Any, a: Any, b: Any) -> Any:
    """A count that is negative, or the whole width or more, shifts every bit out."""
    if not (pair := _integers(a, b)):
        return NotImplemented
    (x, count), width = pair, torch.iinfo(pair[0].dtype).bits
    if type(b) is int and 0 <= b < width:
        return op.Tensor_Scalar(x, b)
    emptied = op.Tensor_Scalar(op.Tensor_Scalar(x, width - 1), 1)
    within = count.clamp(0, width - 1)
    return torch.where(count == within, op.Tensor(x, within), emptied)


def _register_shifts(op: Any, operator: Any) -> None:
    overloads = op.Tensor, op.Tensor_Scalar, op.Scalar_Tensor, operator.Tensor, operator.Scalar
    decomposes(*overloads)(lambda a, b: _shift(op, a, b))


_register_shifts(aten.bitwise_left_shift, aten.__lshift__)
_register_shifts(aten.bitwise_right_shift, aten.__rshift__)
