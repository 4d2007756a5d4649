"""One loaded copy of a program for the whole process, with no weights of its own."""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator

from fedet.aliases import Tensors
from fedet.checks import whole
from fedet.device import Device
from fedet.device.limits import load_within
from fedet.errors import ConfigError, ProgramError
from fedet.program import Program, load
from fedet.runtime import Trainer
from fedet.wire import Layout

ProgramLike = Program | str | os.PathLike[str]

_KEPT = 4
_cache: "OrderedDict[tuple[str, str | None, int | None], LoadedProgram]" = OrderedDict()
_cache_lock = threading.Lock()


def as_program(program: ProgramLike, device: Device | None = None) -> Program:
    if isinstance(program, str | os.PathLike):
        return load(program) if device is None else load_within(device.limits, program)
    if not isinstance(program, Program):
        raise ProgramError(
            f"Expected a Program or the path of a .pte, not a {type(program).__name__}. "
            "Make one with fedet.export(model, loss, (x, y))."
        )
    return program


class LoadedProgram:
    """A `Trainer` that any number of clients take turns on.

    Each turn sets the whole state, so nothing passes from one client to the next.
    """

    def __init__(self, program: Program, method: str | None, threads: int | None) -> None:
        self.source, self.digest = program, program.digest
        self._trainer = Trainer(program, method=method, threads=threads)
        self._lock = threading.Lock()
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self.manifest = self._trainer.manifest
        self.initial: Tensors = self._trainer.state_dict()
        for array in self.initial.values():
            array.flags.writeable = False

    @classmethod
    def of(
        cls, program: ProgramLike, *, method: str | None = None, threads: int | None = None
    ) -> "LoadedProgram":
        """The process's copy of `program`, which is loaded on first use."""
        program = as_program(program)
        if not isinstance(method, str | None):
            raise ConfigError(f"method is {method!r:.80}, but must be one of {program.methods}.")
        threads = None if threads is None else whole("threads", threads, 1, 1024)
        key = (program.digest, method, threads)
        with _cache_lock:
            loaded = _cache.pop(key) if key in _cache else cls(program, method, threads)
            _cache[key] = loaded
            if len(_cache) > _KEPT:
                _cache.popitem(last=False)
        return loaded

    def layout(self, patterns: tuple[str, ...]) -> Layout:
        if patterns not in self._layouts:
            self._layouts[patterns] = Layout(self.manifest, patterns)
        return self._layouts[patterns]

    @contextlib.contextmanager
    def holding(self, state: Tensors) -> Iterator[Trainer]:
        """The trainer with `state` in it, and the program's initial values for the rest."""
        with self._lock:
            self._trainer.load_state_dict(self.initial | state)
            yield self._trainer
