"""The global model: float32 arrays of at least one axis, whatever a strategy returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord

from fedet.aliases import Tensors
from fedet.client.loaded import LoadedProgram, ProgramLike, layout_of
from fedet.errors import StateError
from fedet.wire import Layout
from fedet.wire.arrays import as_float, checked_update, from_record, to_record
from fedet.wire.layout import patterns_of


def initial_arrays(
    program: ProgramLike, *, personal: str | Iterable[str] = (), method: str | None = None
) -> ArrayRecord:
    """A program's initial weights, in the form that is safe under every stock strategy.

    Pass it to a Message strategy's `start`. For a legacy strategy's `initial_parameters`, use
    `ndarrays_to_parameters(arrays.to_numpy_ndarrays())`.
    """
    loaded = LoadedProgram.of(program, method=method)
    return to_record(GlobalModel(loaded, layout_of(loaded, patterns_of(personal))).arrays)


class GlobalModel:
    """The arrays that the server sends, and their way back to a program's state.

    `initial`, by name or by position, also sets which entries travel. The default is the
    program's own shared tensors.
    """

    def __init__(
        self,
        program: LoadedProgram,
        layout: Layout,
        initial: Mapping[str, Any] | Sequence[Any] | None = None,
    ) -> None:
        self._program, self._layout = program, layout
        if initial is None:
            initial = {name: program.initial[name] for name in layout.shared}
        if isinstance(initial, ArrayRecord):
            initial = from_record(initial)
        try:
            if isinstance(initial, Mapping):
                tensors = layout.ordered({name: as_float(a) for name, a in initial.items()})
            else:
                tensors = layout.named([as_float(array) for array in initial])
        except (TypeError, ValueError) as error:
            raise StateError(
                f"The initial weights are not arrays of numbers ({error}). Pass a state_dict()."
            ) from error
        self.arrays: Tensors = {name: array.copy() for name, array in tensors.items()}
        with program.use(layout.to_state(self.arrays)):
            pass  # The trainer refuses a value that no client could load.

    def update(self, aggregate: Tensors) -> None:
        """Take a strategy's result, or raise and stay as before.

        Frozen and personal entries keep their values, and tied ones follow their source, whatever
        noise or rounding did to them.
        """
        moving = {*self._layout.shared, *self._layout.counters} - self._layout.personal
        kept = {name: array for name, array in self.arrays.items() if name not in moving}
        update = checked_update(self.arrays, aggregate | kept)
        mirrored = self._layout.mirror(self.arrays, self._layout.to_state(update))
        self.arrays = {name: as_float(array) for name, array in mirrored.items()}

    def state_dict(self) -> Tensors:
        state = self._program.initial | self._layout.to_state(self.arrays)
        return {name: array.copy() for name, array in state.items()}
