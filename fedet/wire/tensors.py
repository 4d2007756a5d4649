"""Checks on named tensors that someone else sent."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import NonFiniteError, StateError

Shape = tuple[int, ...]

_FLOAT = np.dtype(np.float32)
_SHOWN = 6


def as_float(array: Any) -> np.ndarray:
    """An array or tensor as float32 and at least 1-D, which is all that Flower handles well.

    Its strategies zero integers, and its DP and SecAgg+ code skips or corrupts 0-dim arrays.
    """
    if type(array) is np.ndarray and array.dtype == _FLOAT and array.ndim:
        return array
    if hasattr(array, "detach"):
        array = array.detach().cpu().float()
    with np.errstate(over="ignore"):
        return np.atleast_1d(np.asarray(array).astype(np.float32, copy=False))


def differences(expected: Mapping[str, Shape], seen: Mapping[str, Shape]) -> list[str]:
    """How two sets of named shapes differ. A scalar may have the shape () or (1,)."""
    if expected == seen:
        return []
    return [
        *(f"{name} is missing" for name in expected if name not in seen),
        *(f"{name} is unexpected" for name in seen if name not in expected),
        *(
            f"{name} has shape {seen[name]}, not {shape}"
            for name, shape in expected.items()
            if name in seen and (seen[name] or (1,)) != (shape or (1,))
        ),
    ]


def shapes(tensors: Mapping[str, np.ndarray]) -> dict[str, Shape]:
    return {name: array.shape for name, array in tensors.items()}


def listing(items: Iterable[str]) -> str:
    """The first few of `items`, for an error message."""
    items = list(items)
    more = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + more


def checked_update(before: Tensors, after: Tensors) -> Tensors:
    """`after` as floats in the order of `before`, if it is a finite update of those tensors."""
    if problems := differences(shapes(before), shapes(after)):
        raise StateError(
            f"The update does not match the request: {listing(problems)}.", code="update"
        )
    update = {name: as_float(after[name]) for name in before}
    # A frozen attention mask holds -inf by design, and comes back as it was sent.
    if broken := [
        name
        for name, array in update.items()
        if not np.isfinite(array).all() and not np.array_equal(array, before[name])
    ]:
        raise NonFiniteError(f"The update has non-finite values in {listing(broken)}.")
    return update
