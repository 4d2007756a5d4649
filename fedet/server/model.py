"""The global model: float32 arrays of at least one axis, whatever a strategy returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.runtime.cache import LoadedProgram, ProgramLike
from fedet.wire.arrays import from_record, to_record
from fedet.wire.schema import Schema, schema_of
from fedet.wire.tensors import as_float, checked_update


def initial_arrays(
    program: ProgramLike, *, personal: str | Iterable[str] = (), method: str | None = None
) -> ArrayRecord:
    """A program's initial weights, in the form that is safe under every stock strategy.

    Pass it to a Message strategy's `start`. For a legacy strategy's `initial_parameters`, use
    `ndarrays_to_parameters(arrays.to_numpy_ndarrays())`.
    """
    loaded = LoadedProgram.of(program, method=method)
    return to_record(GlobalModel(loaded, schema_of(loaded, personal)).arrays)


class GlobalModel:
    """The arrays that the server sends, and their way back to a program's state.

    `initial`, by name or by position, also sets which entries travel. The default is the
    program's own shared tensors.
    """

    def __init__(
        self,
        program: LoadedProgram,
        schema: Schema,
        initial: Mapping[str, Any] | Sequence[Any] | None = None,
    ) -> None:
        self._program, self._schema = program, schema
        if initial is None:
            initial = {name: program.initial[name] for name in schema.shared}
        if isinstance(initial, ArrayRecord):
            initial = from_record(initial)
        try:
            if isinstance(initial, Mapping):
                tensors = schema.ordered({name: as_float(a) for name, a in initial.items()})
            else:
                tensors = schema.named([as_float(array) for array in initial])
        except (TypeError, ValueError) as error:
            raise StateError(
                f"The initial weights are not arrays of numbers ({error}). Pass a state_dict()."
            ) from error
        self.arrays: Tensors = {name: array.copy() for name, array in tensors.items()}
        with program.use(schema.to_state(self.arrays)):
            pass  # The trainer refuses a value that no client could load.

    def checked(self, aggregate: Tensors) -> Tensors:
        """A strategy's result as the next `arrays`, if it is a finite update of these.

        Frozen and personal entries keep their values, and tied ones follow their source, whatever
        noise or rounding did to them.
        """
        moving = self._schema.moving
        kept = {name: array for name, array in self.arrays.items() if name not in moving}
        update = checked_update(self.arrays, aggregate | kept)
        mirrored = self._schema.mirror(self.arrays, self._schema.to_state(update))
        return {name: as_float(array) for name, array in mirrored.items()}

    def state_dict(self) -> Tensors:
        state = self._program.initial | self._schema.to_state(self.arrays)
        return {name: array.copy() for name, array in state.items()}
