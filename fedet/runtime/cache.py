"""The process's loaded programs: one copy of each, on which any number of clients take turns."""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import ConfigError, FedetError, ProgramError
from fedet.program import Program, load
from fedet.runtime import bindings
from fedet.runtime.state import checked_state
from fedet.runtime.trainer import Trainer

ProgramLike = Program | str | os.PathLike[str]

_KEPT = 4
_cache: "OrderedDict[tuple[str, str], LoadedProgram]" = OrderedDict()
_cache_lock = threading.Lock()


def as_program(program: ProgramLike) -> Program:
    """`program`, or the one in the file at that path."""
    if isinstance(program, str | os.PathLike):
        return load(program)
    if not isinstance(program, Program):
        raise ProgramError(
            f"Expected a Program or the path of a .pte, not a {type(program).__name__}. "
            "Make one with fedet.export(model, loss, (x, y))."
        )
    return program


def find(digest: str) -> Program | None:
    """The program with this digest, if it is loaded."""
    with _cache_lock:
        _drop_changed()
        return next((each.source for each in _cache.values() if each.digest == digest), None)


def clear() -> None:
    """Drop every loaded program. One that is still in use is freed when its last user lets go."""
    with _cache_lock:
        _cache.clear()


def _drop_changed() -> None:
    """A program whose base was written to cannot run, so a sound copy must take its place."""
    for key, loaded in list(_cache.items()):
        if (base := loaded.source.base) and base.has_changed():
            del _cache[key]


class _SharedTrainer(Trainer):
    """A trainer that takes no snapshots, because each turn sets its whole state.

    The arrays that were last loaded stand in for the snapshot of the next `fit`. After that there
    is none: a later `fit` copies only what FedProx needs, and an error does not undo its steps.
    """

    _remembers_names = False  # Each caller arranges its own.
    loaded: Tensors | None = None

    def begin(self, checked: Tensors) -> None:
        """Start a turn. The seeds and the ε of the last one were another client's."""
        self._fits, self._spent, self.loaded = 0, [], checked
        self._session.restore(checked)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loaded = checked_state(state, self.manifest)
        self._session.restore(self.loaded)

    def _starting_state(self, without: Collection[str]) -> Mapping[str, np.ndarray]:
        start, self.loaded = self.loaded or self.weights, None
        return start


def _lasting(array: np.ndarray, pte: bytes) -> np.ndarray:
    """A read-only copy of `array`. For a large one, the bytes of the program's file serve."""
    data = np.ascontiguousarray(array).data.cast("B") if array.size else b""
    start = pte.find(data) if array.nbytes > 2**20 else -1
    if start < 0 or start % array.itemsize:
        pte, start = bytes(data), 0
    return np.frombuffer(pte, array.dtype, array.size, start).reshape(array.shape)


class LoadedProgram:
    """A program in memory, with no weights of its own. Get one from `of`.

    Attributes:
        source: The `Program`.
        initial: The state that it was exported with, read-only.
    """

    def __init__(self, program: Program, method: str | None) -> None:
        self.source, self.digest = program, program.digest
        self._trainer = _SharedTrainer(program, method=method)
        self._lock, self._in_use = threading.RLock(), False
        self.manifest = self._trainer.manifest
        self.initial: Tensors = {
            n: _lasting(a, program.pte) for n, a in self._trainer.weights.items()
        }

    @classmethod
    def of(
        cls, program: ProgramLike, *, method: str | None = None, threads: int | None = None
    ) -> "LoadedProgram":
        """The process's copy of `program`, which is loaded on first use.

        Args:
            method: The training method, for a stock program that has several.
            threads: The count that `use` will be given. A method is tied to the pool that it
                was loaded under, so this spares the first turn from loading it again.
        """
        program = as_program(program)
        if not isinstance(method, str | None):
            raise ConfigError(f"method is {method!r:.80}, but must be one of {program.methods}.")
        key = (program.digest, program.manifest_of(method).method)
        with _cache_lock:
            _drop_changed()
            if threads is None and (loaded := _cache.get(key)):
                _cache.move_to_end(key)
                return loaded
        with bindings.thread_pool(threads), _cache_lock:
            loaded = _cache[key] = _cache.pop(key) if key in _cache else cls(program, method)
            if len(_cache) > _KEPT:
                _cache.popitem(last=False)
        return loaded

    @contextlib.contextmanager
    def use(
        self,
        state: Mapping[str, Any],
        *,
        checked: Tensors | None = None,
        threads: int | None = None,
    ) -> Iterator[Trainer]:
        """Take a turn on the trainer. Nothing passes from one turn to the next.

        The state is copied once, into the program's arena. `Trainer.weights` shows the result
        until the turn ends, so copy what must outlive it.

        Args:
            state: Some or all of the state; the rest takes its initial values. Leave these arrays
                unchanged during the turn, because they serve as FedProx's anchor.
            checked: Goes beneath `state`. It is a result of `checked_state`, for many turns.
            threads: The size of the process's thread pool for this turn. The default leaves it.
        """
        with bindings.thread_pool(threads), self._lock:
            if self._in_use:
                raise FedetError(
                    "This program's shared trainer is already at work in this thread. To run the "
                    "model from inside a data set or a metric, make a fedet.Trainer of your own."
                )
            self._in_use = True
            try:
                own = checked_state(state, self.manifest, partial=True) if state else {}
                self._trainer.begin(self.initial | (checked or {}) | own)
                yield self._trainer
            finally:
                self._in_use, self._trainer.loaded = False, None
