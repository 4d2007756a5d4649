"""The example batch, from tensors, arrays or a table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fedet.compiler.precision import HALF
from fedet.data.batch import InputSpec
from fedet.data.frames import names_of
from fedet.data.names import Names
from fedet.data.source import Source, as_source, is_table, map_leaves
from fedet.data.tables import default_target
from fedet.errors import DataError, ExportError

_USUAL = {"float64": "float32", "int32": "int64", "int16": "int64"}
"""What PyTorch's layers and losses take in place of these NumPy dtypes."""


class Example(NamedTuple):
    """``x`` and ``y``, and their names if they come from a table."""

    x: Any
    y: Any
    names: Names


def read_example(example: Any) -> Example:
    if isinstance(example, Example):
        return example
    groups = {}

    def read(name: str, value: Any) -> Any:
        if not is_table(value):
            return value
        source = as_source((value,))
        groups[name] = source.names.columns
        return source.take(np.arange(len(source)))[0]

    try:
        if isinstance(example, Source) or is_table(example):
            source = as_source(example)
            return Example(*source.take(np.arange(len(source))), source.names)
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise ExportError(f"The example must be a pair (x, y) or a table, not {example!r:.80}.")
        x, y = map(_tuples, example)
        return Example(map_leaves(read, x, "x"), map_leaves(read, y, "y"), Names.of(groups))
    except DataError as error:
        raise ExportError(f"The example cannot be read. {error}") from error


def inputs_only(x: Any) -> Any:
    """An example for a model with no loss. A table may have a target or not."""
    if is_table(x) and default_target(names_of(x)) is not None:
        return x
    return x if isinstance(x, Source) else (x, None)


def named(specs: Sequence[InputSpec], names: Names) -> list[InputSpec]:
    """``specs`` with the names that `names_in` reads from them."""
    result, home = {spec.name: spec for spec in specs}, {*names.places}
    for letter, columns, rest in (
        ("x", names.columns, {"encoding": names.encoding or None}),
        ("y", names.targets, {"classes": names.classes or None}),
    ):
        if not (keys := [key for key in result if key[0] == letter]):
            continue
        groups = {key: tuple(name for name in columns if (name, key) in home) for key in keys}
        if (
            sum(groups.values(), ()) != columns
        ):  # The table is one array, or a function regroups it.
            groups = {keys[0]: columns}
        result |= {key: replace(result[key], columns=groups[key] or None) for key in groups}
        result[keys[0]] = replace(result[keys[0]], **rest)  # type: ignore[arg-type]
    return list(result.values())


def _tuples(tree: Any) -> Any:
    """A ``DataLoader`` gives several inputs as a list."""
    is_group = isinstance(tree, list) and tree and isinstance(tree[0], torch.Tensor)
    return tuple(tree) if is_group else tree


def as_tensor(name: str, value: Any, *, widen: bool) -> torch.Tensor:
    """A copy of one input. NumPy has no bfloat16, so that is widened even without ``widen``."""
    try:
        if not isinstance(value, torch.Tensor):
            array = np.array(value)
            value = torch.from_numpy(array.astype(_USUAL.get(array.dtype.name, array.dtype)))
        tensor = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        if tensor.dtype == torch.bfloat16 or (widen and tensor.dtype in HALF):
            tensor = tensor.float()
        sound = (tensor.numpy() < np.inf).all()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ExportError(f"The example's {name} is not a plain tensor: {error}") from error
    if not sound:
        raise ExportError(f"The example's {name} holds NaN or inf. Only a mask's -inf is allowed.")
    return tensor
