"""The signatures of a .pte file's methods, read without running or loading anything."""

import struct
from dataclasses import dataclass

from fedet.program.flatbuffer import Table

_DTYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64"}
_DTYPES |= {5: "float16", 6: "float32", 7: "float64", 11: "bool", 15: "bfloat16"}
_INT, _TENSOR, _STRING = 2, 5, 6


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    dynamic: bool
    contiguous: bool
    stored: bool
    """Whether the file, or the .ptd beside it, holds the tensor's first value."""


Slot = TensorInfo | int | str | None


@dataclass(frozen=True)
class Method:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    arena_bytes: int


def read_methods(data: bytes) -> dict[str, Method]:
    """Every method by name. Raises ``struct.error`` if the file is cut short or damaged."""
    program = Table.root(data)
    if data[8:10] == b"eh":
        size, base = struct.unpack_from("<QQ", data, 16)
        ends = [base + s.scalar(0, "Q") + s.scalar(1, "Q") for s in program.tables(4)]
        if max([size, *ends]) > len(data):
            raise struct.error(f"it has {len(data)} of {max([size, *ends])} bytes")
    return {
        plan.string(0): Method(
            inputs=tuple(_slot(plan.item(2, i)) for i in plan.numbers(3, "i")),
            outputs=tuple(_slot(plan.item(2, i)) for i in plan.numbers(4, "i")),
            arena_bytes=sum(plan.numbers(8, "q")[1:]),
        )
        for plan in program.tables(1)
    }


def _slot(value: Table) -> Slot:
    kind, body = value.scalar(0, "B"), value.table(1)
    if body is None or kind not in (_INT, _TENSOR, _STRING):
        return None
    if kind != _TENSOR:
        return body.scalar(0, "q") if kind == _INT else body.string(0)
    order, extra = body.numbers(3, "B"), body.table(9)
    return TensorInfo(
        shape=body.numbers(2, "i"),
        dtype=_DTYPES.get(body.scalar(0, "b"), "unknown"),
        dynamic=body.scalar(8, "b") != 0,
        contiguous=list(order) == sorted(order),
        stored=body.scalar(5, "I") > 0 or (extra is not None and extra.scalar(2, "b") == 1),
    )
