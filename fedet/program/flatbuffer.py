"""A bounds-checked FlatBuffers reader.

ExecuTorch's own readers import torch, and its loader accepts damaged files that fail later.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """A table whose fields go by their position in the schema. Damage raises ``struct.error``."""

    data: bytes
    position: int

    @classmethod
    def root(cls, data: bytes, start: int = 0) -> "Table":
        return cls(data, cls(data, 0)._follow(start))

    def scalar(self, field: int, code: str) -> Any:
        at = self._find(field)
        return self._read(code, at) if at else 0

    def table(self, field: int) -> "Table | None":
        at = self._find(field)
        return Table(self.data, self._follow(at)) if at else None

    def numbers(self, field: int, code: str) -> tuple[int, ...]:
        start, count = self._vector(field)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def string(self, field: int) -> str:
        start, count = self._vector(field)
        return struct.unpack_from(f"{count}s", self.data, start)[0].decode(errors="replace")

    def tables(self, field: int) -> Iterator["Table"]:
        return (self.item(field, index) for index in range(self._vector(field)[1]))

    def item(self, field: int, index: int) -> "Table":
        start, count = self._vector(field)
        if not 0 <= index < count:
            raise struct.error(f"index {index} is outside a vector of {count}")
        return Table(self.data, self._follow(start + 4 * index))

    def _read(self, code: str, at: int) -> Any:
        if at < 0:
            raise struct.error("negative offset")
        return struct.unpack_from("<" + code, self.data, at)[0]

    def _follow(self, at: int) -> int:
        return at + self._read("I", at)

    def _find(self, field: int) -> int:
        vtable = self.position - self._read("i", self.position)
        slot = 4 + 2 * field
        offset = self._read("H", vtable + slot) if slot < self._read("H", vtable) else 0
        return offset and self.position + offset

    def _vector(self, field: int) -> tuple[int, int]:
        at = self._find(field)
        if not at:
            return 0, 0
        start = self._follow(at)
        return start + 4, self._read("I", start)
