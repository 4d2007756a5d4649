"""Checks on named tensors that come from outside."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.checks import all_finite
from fedet.data.batch import cast
from fedet.data.source import as_array
from fedet.errors import DataError, NonFiniteError, StateError
from fedet.program import Manifest


def checked_state(state: Any, manifest: Manifest, *, partial: bool = False) -> Tensors:
    """``state`` in the program's dtypes, or an error that lists every difference.

    An array that already fits is not copied. A ``partial`` state may leave tensors out.
    """
    if not isinstance(state, Mapping):
        raise StateError(f"A state maps names to arrays; got a {type(state).__name__}.")
    specs = {spec.name: spec for spec in manifest.state}
    sources = {entry.name: entry.source for entry in manifest.state_dict}
    problems = [f"{name} is missing" for name in specs if name not in state and not partial]
    for name in (name for name in state if name not in specs):
        if name not in sources:
            problems.append(f"{name} is not in the program")
        else:
            role = f"tied to {sources[name]}" if sources[name] else "frozen"
            problems.append(f"{name} is {role}, so it is not part of the state")
    checked = {}
    for name in (name for name in specs if name in state):
        try:
            checked[name] = _fitted(name, as_array(name, state[name]), specs[name].dtype)
        except DataError as error:
            problems.append(str(error).rstrip("."))
            continue
        if checked[name].shape != specs[name].shape:
            problems.append(f"{name} has shape {checked[name].shape}, not {specs[name].shape}")
        elif name in manifest.variances and checked[name].min(initial=0) < 0:
            problems.append(f"{name} is a variance, but holds {checked[name].min()}")
    if problems:
        raise StateError("The state does not fit the program:\n- " + "\n- ".join(problems))
    return checked


def require_finite(tensors: Mapping[str, np.ndarray], context: str) -> None:
    for name, tensor in tensors.items():
        if not all_finite(tensor):
            raise NonFiniteError(f"{context} {name} is not finite. Lower lr, or check the loss.")


def _fitted(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    is_plain = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return array if is_plain and all_finite(array) else cast(name, array, dtype)
