"""A client's view of a loaded program: within its device's limits, and with its layout."""

import os
from weakref import WeakKeyDictionary

from fedet.device import Device
from fedet.device.limits import load_within
from fedet.program import Program
from fedet.runtime import cache
from fedet.runtime.cache import LoadedProgram, ProgramLike
from fedet.wire import Layout

__all__ = ["LoadedProgram", "ProgramLike", "as_program", "layout_of"]

_layouts: WeakKeyDictionary[LoadedProgram, dict[tuple[str, ...], Layout]] = WeakKeyDictionary()


def as_program(program: ProgramLike, device: Device | None = None) -> Program:
    if device is not None and isinstance(program, str | os.PathLike):
        return load_within(device.limits, program)
    return cache.as_program(program)


def layout_of(program: LoadedProgram, patterns: tuple[str, ...]) -> Layout:
    layouts = _layouts.setdefault(program, {})
    if patterns not in layouts:
        layouts[patterns] = Layout(program.manifest, patterns)
    return layouts[patterns]
