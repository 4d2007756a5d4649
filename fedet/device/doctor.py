"""The checks of ``fedet doctor``. They leave the device's folder as it was."""

import importlib
import importlib.metadata
import json
import math
import os
import platform
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import psutil
from rich.filesize import decimal

from fedet.data.batch import conform, source_for
from fedet.data.parts import examples_at
from fedet.data.source import Source, Subset, leaves
from fedet.device import readiness, sensors
from fedet.device.folder import Device
from fedet.device.limits import Limits, admit, load_within
from fedet.errors import ConfigError, DataError, FedetError, FedetWarning, StateError
from fedet.program import Program
from fedet.runtime import Trainer, bindings

_T = TypeVar("_T")
_TRIAL_STEPS = 5


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "FAIL", "skip"]
    check: str
    text: str


class _NeedsError(Exception):
    """A check cannot run, because one before it failed."""


class Doctor:
    """Does what a round would do, step by step. Each check raises, or says what it saw."""

    def __init__(
        self,
        program: Path | None,
        examples: Path | None,
        folder: Path | None,
        *,
        ptd: Path | None,
        method: str | None,
    ) -> None:
        self._path, self._examples, self._folder = program, examples, folder
        self._ptd, self._method = ptd, method
        self._limits = Limits()
        self._device: Device | None = None
        self._program: Program | None = None
        self._trainer: Trainer | None = None
        self._source: Source | None = None
        self._notes: list[str] = []

    def findings(self) -> Iterator[Finding]:
        checks: dict[str, Callable[[], str]] = {"runtime": _runtime, "flower": _flower}
        if self._folder is not None:
            checks |= {
                "limits": self._read_limits,
                "readiness": self._readiness,
                "state": self._state,
            }
        if self._path is not None:
            checks |= {"program": self._read_program, "memory": self._load}
        if self._folder is not None:
            checks["disk"] = self._disk
        if self._examples is not None:
            checks |= {"data": self._scan, "training": self._train}
        for name, check in checks.items():
            # What a round would warn of, such as a doubt about the data, is shown as a note too.
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", FedetWarning)
                try:
                    finding = Finding("ok", name, check())
                except FedetError as error:
                    finding = Finding("FAIL", name, str(error))
                except _NeedsError:
                    finding = Finding("skip", name, "Fix what failed above first.")
            yield finding
            notes, self._notes = self._notes + [str(each.message) for each in warned], []
            yield from (Finding("note", name, note) for note in notes)

    def _read_limits(self) -> str:
        self._device = Device(_given(self._folder))
        self._limits, path = self._device.limits, self._device.folder / "device.toml"
        if not os.path.exists(path):  # noqa: PTH110
            return f"The defaults: there is no {path}."
        return f"{path} sets {_described(self._limits) or 'nothing but defaults'}."

    def _readiness(self) -> str:
        _given(self._device)
        limits, charge, degrees = self._limits, sensors.battery(), sensors.temperature()
        if charge is None and (limits.require_mains or limits.min_battery is not None):
            self._notes.append(
                "No battery is reported, so min-battery and require-mains never apply."
            )
        percent = None if charge is None else charge.percent
        if charge is not None and percent is None and limits.min_battery is not None:
            self._notes.append("The battery reports no charge, so min-battery never applies.")
        if degrees is None and limits.max_temperature is not None:
            self._notes.append("No temperature is reported, so max-temperature never applies.")
        readiness.require_ready(limits)
        readings = [] if percent is None else [f"battery at {percent:.0f}%"]
        readings += [] if degrees is None else [f"{degrees:.1f} °C"]
        return ", ".join(["Ready to work now", *readings]) + "."

    def _state(self) -> str:
        device = _given(self._device)
        keys, problems = device.state.stored(), []
        device.ledger.read()
        for key in keys:
            try:
                device.state.read(key)
            except FedetError as error:
                if key.endswith(".global"):
                    self._notes.append(
                        f"The global model of {key[:12]} is damaged; its next run replaces it."
                    )
                else:
                    problems.append(str(error))
        try:
            device.state.latest()
        except FedetError:
            self._notes.append(
                "The record of the latest program is damaged; the next run replaces it."
            )
        if problems:
            raise StateError(" ".join(problems))
        self._programs(device)
        return f"{len(keys)} stored file(s), and none that stops a round."

    def _programs(self, device: Device) -> None:
        """Each base is read whole, since a round trusts one that is unchanged since its check."""
        store, damaged = device.programs, []
        present = store.installed.bases.digests() | store.cached.bases.digests()
        for folder in store.folders:
            for digest in folder.digests():
                name = f"{digest[:12]} in {folder.path}"
                if (program := folder.own_part(digest)) is None:
                    self._notes.append(f"{name} is damaged; a server must send it again.")
                elif program.base and program.base.digest not in present:
                    self._notes.append(f"{name} lacks its base; a server must send it.")
            for base in sorted(folder.bases.digests()):
                if not (path := folder.bases.whole(base)).exists():
                    size = decimal(folder.bases.size(base))
                    self._notes.append(f"{size} of the base {base[:12]} has come so far.")
                elif not folder.bases.is_sound(base):
                    damaged.append(str(path))
        if damaged:
            raise StateError(
                f"The base in {' and '.join(damaged)} is damaged. Delete it, and a server sends it "
                "again; so does `fedet install`."
            )

    def _disk(self) -> str:
        folder = _given(self._device).folder
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise ConfigError(f"This user cannot write in {existing}. Give it to the node's user.")
        free, needed = shutil.disk_usage(existing).free, 1
        if (program := self._program) is not None:
            state = program.manifest_of(self._method).state
            # The model, its residual, and one file that is being replaced.
            needed = 3 * sum(np.dtype(t.dtype).itemsize * math.prod(t.shape) for t in state)
            needed += _still_to_come(program, _given(self._device))
        if free < needed:
            raise ConfigError(
                f"{existing} has {decimal(free)} free, and rounds need {decimal(needed)}. "
                "Free some space."
            )
        return f"{decimal(free)} free in {existing}."

    def _read_program(self) -> str:
        program = load_within(self._limits, _given(self._path), self._ptd)
        program.manifest_of(self._method)
        admit(self._limits, program.digest, program.size, program.working_memory)
        self._program = program
        return f"{decimal(program.size)}, digest {program.digest}."

    def _load(self) -> str:
        program = _given(self._program)
        needed, free = program.working_memory, psutil.virtual_memory().available
        seen = f"A step works in {decimal(needed)}, and {decimal(free)} is available."
        if needed > free:
            raise ConfigError(f"{seen} Stop other programs, or export with a smaller batch.")
        readiness.cap_threads(self._limits)
        self._trainer = Trainer(program, method=self._method)
        return seen

    def _scan(self) -> str:
        trainer = self._trainer
        targets = "y" if trainer is None else trainer.manifest.target_name
        arrays = examples_at(_given(self._examples), targets)
        trainer = _given(trainer)
        inputs, size = trainer.manifest.inputs, trainer.manifest.batch_size
        if arrays is None or not len(source := source_for(arrays, inputs)):
            raise DataError("The data has no examples.")
        for start in range(0, len(source), size):
            rows = np.arange(start, min(start + size, len(source)))
            try:
                x, y = source.take(rows)
                conform(leaves(x, "x") | leaves(y, "y"), inputs)
            except DataError as error:
                raise DataError(f"Rows {rows[0]} to {rows[-1]}: {error}") from error
        self._source = source
        return f"All {len(source):,} examples fit the program."

    def _train(self) -> str:
        trainer, source = _given(self._trainer), _given(self._source)
        started = time.perf_counter()
        if ordered := trainer.manifest.ordered:
            self._notes.append(
                "This program's rows cannot be shuffled, so rounds must set shuffle to false."
            )
        result = trainer.fit(source, lr=0.0, max_steps=_TRIAL_STEPS, shuffle=not ordered)
        epoch = (time.perf_counter() - started) / result.num_examples * len(source)
        trainer.evaluate(Subset(source, range(min(len(source), trainer.manifest.batch_size))))
        if epoch > (self._limits.max_seconds or math.inf):
            self._notes.append(
                f"max-seconds is {self._limits.max_seconds:g}, so rounds will use part of the data."
            )
        return (
            f"The loss is {result.loss:.4g}, and an epoch takes about {epoch:.3g} s on "
            f"{bindings.thread_count()} thread(s)."
        )


def _still_to_come(program: Program, device: Device) -> int:
    """The bytes that a delivery would add to the device's cache, which must have the room."""
    folders, base = device.programs.folders, program.base
    of_base = max(folder.bases.size(base.digest) for folder in folders) if base else 0
    has_own_part = any(folder.own_part(program.digest) for folder in folders)
    if has_own_part and (base is None or of_base == base.size):
        return 0
    device.programs.require_room(program.size, base.digest if base else None)
    return max(program.size - of_base, 0)


def _runtime() -> str:
    bindings.native()
    return (
        f"ExecuTorch {importlib.metadata.version('executorch')}, "
        f"{'lean' if bindings.is_lean() else 'with torch'}, on Python "
        f"{platform.python_version()} for {platform.machine()}."
    )


def _flower() -> str:
    try:
        importlib.import_module("flwr.clientapp")
    except ImportError as error:
        raise ConfigError(f"Flower does not load ({error}). Install fedet again.") from error
    return f"Flower {importlib.metadata.version('flwr')}."


def _described(limits: Limits) -> str:
    """The limits that differ from the defaults, as fedet has understood them."""

    def show(name: str, value: object) -> str:
        if isinstance(value, frozenset):
            return f"[{', '.join(sorted(digest[:12] for digest in value))}]"
        if isinstance(value, int) and name.endswith(("size", "memory")):
            return decimal(value)
        return f"{value:g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)

    defaults = vars(Limits())
    return ", ".join(
        f"{name.replace('_', '-')} = {show(name, value)}"
        for name, value in vars(limits).items()
        if value != defaults[name]
    )


def _given(value: _T | None) -> _T:
    if value is None:
        raise _NeedsError
    return value
