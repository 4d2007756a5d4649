"""The example batch, from tensors, arrays or a table."""

from typing import Any

import numpy as np
import torch

from fedet.compiler.precision import HALF
from fedet.data.source import Source, as_source, is_table, leaves, map_leaves
from fedet.errors import DataError, ExportError

_USUAL = {"float64": "float32", "int32": "int64", "int16": "int64"}
"""What PyTorch's layers and losses take in place of these NumPy dtypes."""


def read_example(example: Any) -> tuple[Any, Any, dict[str, tuple[str, ...] | None]]:
    """``x`` and ``y``, and the names of the columns of each input that comes from a table."""
    columns = {}

    def read(name: str, value: Any) -> Any:
        if not is_table(value):
            return value
        source = as_source((value,))
        columns[name] = source.columns
        return source.take(np.arange(len(source)))[0]

    try:
        if isinstance(example, Source) or is_table(example):
            source = as_source(example)
            x, y = source.take(np.arange(len(source)))
            return x, y, {next(iter(leaves(x, "x"))): source.columns}
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise ExportError(f"The example must be a pair (x, y) or a table, not {example!r:.80}.")
        return map_leaves(read, _tuples(example[0]), "x"), _tuples(example[1]), columns
    except DataError as error:
        raise ExportError(f"The example cannot be read. {error}") from error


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
