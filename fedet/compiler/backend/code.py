"""The values and instructions of a method, as they are being written."""

from collections.abc import Sequence
from typing import Any

from fedet.compiler.backend.container import Container
from fedet.compiler.internals import pte_schema as pte


class Code:
    """An instruction refers to a value by its position, which `add` gives."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.instructions: list[Any] = []
        self._operators: dict[str, int] = {}
        self._delegates: dict[int, int] = {}
        self._literals: dict[Any, int] = {}

    def add(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def literal(self, value: Any) -> int:
        kinds = {bool: pte.Bool, int: pte.Int, float: pte.Double, str: pte.String}
        key = (type(value), value)
        if key not in self._literals:
            self._literals[key] = self.add(pte.Null() if value is None else kinds[key[0]](value))
        return self._literals[key]

    def call(self, operator: str, args: list[int]) -> None:
        index = self._operators.setdefault(operator, len(self._operators))
        self.instructions.append(pte.KernelCall(index, args))

    def scalar(self, operator: str, *args: int) -> int:
        """The result of an operator that gives a number or a truth value."""
        self.call(operator, [*args, result := self.add(pte.Int(0))])
        return result

    def delegate(self, blob: int, args: list[int]) -> None:
        index = self._delegates.setdefault(blob, len(self._delegates))
        self.instructions.append(pte.DelegateCall(index, args))

    def skip_unless(self, condition: int) -> Any:
        """A jump to where it is next given to `land`."""
        self.instructions.append(pte.JumpFalseCall(condition, 0))
        return self.instructions[-1]

    def land(self, *skips: Any) -> None:
        for skip in skips:
            skip.destination_instruction = len(self.instructions)

    def finish(
        self,
        container: Container,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        arena: int,
    ) -> None:
        delegates = [
            pte.BackendDelegate(
                "XnnpackBackend", pte.BackendDelegateDataReference(pte.DataLocation.INLINE, i), []
            )
            for i in self._delegates
        ]
        operators = [pte.Operator(*operator.partition(".")[::2]) for operator in self._operators]
        container.add_method(
            name, self.values, inputs, outputs, self.instructions, operators, delegates, arena
        )
