"""The batch size as a symbol, and the sizes for which a trace holds."""

import builtins
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from fedet.compiler.internals import ConstantSource, FakeTensor, ShapeEnv
from fedet.compiler.ir.sizes import Narrowed, Varying, number


class BatchSize:
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, self.env = sizes, ShapeEnv()
        self.rows: Any = sizes[-1]
        self._tables: dict[Any, Any] = {}
        self._guards_seen = 0
        if len(sizes) > 1:
            self._symbol = self.env.create_symbol(self.rows, ConstantSource("rows"))
            self.rows = self.env.create_symintnode(self._symbol, hint=self.rows)

    def resolve(self, value: Any) -> Any:
        """A symbolic number as its value at each batch size."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        expression: Any = value.node._expr
        if len(self.sizes) == 1 and expression.free_symbols:
            raise NotImplementedError("a size that depends on the data")
        if expression not in self._tables:
            kind = value.node.pytype
            self._tables[expression] = number(self._at(expression, n, kind) for n in self.sizes)
        return self._tables[expression]

    def confirm(self) -> None:
        """Raise `Narrowed` if a decision since the last call does not hold for every size.

        PyTorch reasons as if a symbol were never 1, so only a run can confirm that size.
        """
        guards, self._guards_seen = self.env.guards[self._guards_seen :], len(self.env.guards)
        for guard in guards:
            held = [n for n in self.sizes if n > 1 and self._at(guard.expr, n, bool)]
            if len(held) < len(self.sizes) - (1 in self.sizes) or not self.rows.node.expr.is_Symbol:
                raise Narrowed(tuple(held))

    def require(self, *lengths: Any) -> None:
        """Raise `Narrowed` if an axis is empty at only some sizes, as that of ``x[2:]`` is."""
        for length in lengths:
            if isinstance(length, Varying) and min(length.values) < 1:
                is_empty = [n < 1 for n in length.values]
                pairs = zip(self.sizes, is_empty, strict=True)
                raise Narrowed(tuple(size for size, empty in pairs if empty == is_empty[-1]))

    def _at(self, expression: Any, rows: int, kind: type) -> Any:
        try:
            return kind(expression.subs(self._symbol, rows))
        except (ZeroDivisionError, TypeError):
            return math.nan if kind is float else kind(0)


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Let ``len(x)`` stay symbolic. Python would turn it into the example's batch size."""
    original = builtins.len

    def length(sized: Any, /) -> Any:
        is_traced = type(sized) is FakeTensor and sized.dim() > 0
        return sized.shape[0] if is_traced else original(sized)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = original
