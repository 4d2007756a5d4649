"""Leaving the user's objects as they were found, whatever running them does.

Export runs the model itself and not a copy. A loss or a hook often reaches the model through a
closure or a global, as in ``loss + model.aux_loss``. Beside a copy it would read the original's
stale values, and the program would be wrong without a word.
"""

import contextlib
import copy
import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = (dict, list, set, deque)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ATOMS = (type, types.ModuleType, str, bytes, int, float, type(None), torch.fx.Graph)
# A model may hold its trainer, and that a whole data set. These bound the search and the copies.
_DEPTH, _ITEMS, _BYTES = 7, 10_000, 16 << 20


@contextlib.contextmanager
def restoring(objects: Iterable[Any], spared: Collection[int] = ()) -> Iterator[None]:
    """Afterwards put back the contents of ``objects``, and the global random states.

    The values of tensors whose ids are ``spared`` are the caller's to protect.
    """
    with contextlib.ExitStack() as undo, torch.random.fork_rng(devices=[]):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        room = _BYTES
        for part in objects:
            if restore := _saved(part):
                undo.callback(restore)
            if _has_values(part) and id(part) not in spared and part.nbytes <= room:
                room -= part.nbytes
                undo.callback(_saved_values(part))
        yield


def reachable(roots: Iterable[Any]) -> list[Any]:
    """``roots``, and what running them may change: attributes, hooks, closures and globals."""
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_DEPTH):
        new = {id(part): part for part in level if not isinstance(part, _ATOMS)}
        new = {key: part for key, part in new.items() if key not in found}
        found |= new
        level = [inner for part in new.values() for inner in _held_by(part)]
    return list(found.values())


def _held_by(part: Any) -> Iterable[Any]:
    if isinstance(part, (*_CONTAINERS, tuple)):
        items = dict.values(part) if isinstance(part, dict) else part
        return list(items) if len(items) <= _ITEMS else ()
    if isinstance(part, types.MethodType):
        return part.__self__, part.__func__
    if isinstance(part, functools.partial):
        return part.func, part.args, part.keywords
    if isinstance(part, types.FunctionType):
        return *(part.__closure__ or ()), part.__defaults__, *_globals_of(part).values()
    if isinstance(part, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            return [part.cell_contents]
    if _is_pythons_own(type(part)) and not isinstance(part, types.SimpleNamespace):
        return ()  # Loggers, locks and files belong to the whole process.
    return getattr(part, "__dict__", None), type(part).forward if isinstance(part, nn.Module) else 0


def _is_pythons_own(kind: type) -> bool:
    """A module's name proves nothing: ``exec`` calls it builtins, and a user's may be code.py."""
    module = sys.modules.get(name := str(kind.__module__))
    if name.partition(".")[0] not in sys.stdlib_module_names:
        return False
    is_there = getattr(module, kind.__name__, None) is kind
    return is_there and (getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES)


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function of the user's own names. A library's are its own affair."""
    code, names = function.__code__, function.__globals__
    own = not code.co_filename.startswith(_LIBRARIES)
    return {name: names[name] for name in code.co_names if own and name in names}


def _saved(part: Any) -> Callable[[], Any] | None:
    """A function that gives ``part`` the contents that it has now."""
    if isinstance(part, _CONTAINERS):
        return functools.partial(_refill, part, _contents(part))
    if isinstance(part, types.FunctionType):
        return functools.partial(part.__globals__.update, _globals_of(part))
    if isinstance(part, types.CellType) and (held := [*_held_by(part)]):
        return functools.partial(setattr, part, "cell_contents", *held)
    if isinstance(part, torch.Tensor) and part.is_leaf:
        return functools.partial(_reset_gradient, part, part.requires_grad, part.grad)
    if isinstance(part, torch.Generator):
        return functools.partial(part.set_state, part.get_state())
    if isinstance(part, np.random.Generator):
        return functools.partial(setattr, part.bit_generator, "state", part.bit_generator.state)
    if isinstance(part, np.random.RandomState):
        return functools.partial(part.set_state, part.get_state())
    if type(part) is random.Random:
        return functools.partial(part.setstate, part.getstate())
    return None


def _contents(container: Any) -> list[Any]:
    """Its items, or for a dict its keys and then its values."""
    return [*container, *dict.values(container)] if isinstance(container, dict) else [*container]


def _refill(container: Any, contents: list[Any]) -> None:
    if [*map(id, _contents(container))] == [*map(id, contents)]:
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _reset_gradient(tensor: torch.Tensor, required: bool, gradient: torch.Tensor | None) -> None:
    if tensor.requires_grad != required:
        tensor.detach_().requires_grad_(required)
    if tensor.grad is not gradient:
        tensor.grad = gradient


def _has_values(part: Any) -> bool:
    if type(part) is np.ndarray:
        return part.flags.writeable and not part.dtype.hasobject
    is_plain = type(part) in (torch.Tensor, nn.Parameter) and part.layout == torch.strided
    return is_plain and part.is_cpu and not (part.is_quantized or part.is_nested)


def _saved_values(part: Any) -> Callable[[], None]:
    live = part if isinstance(part, np.ndarray) else part.data
    before = copy.deepcopy(live) if isinstance(live, np.ndarray) else live.clone()

    def restore() -> None:
        if ((live != before) & ((live == live) | (before == before))).any():
            live[...] = before

    return restore
