"""The `lengths` and `pad` of `export`: which inputs are sequences, and what fills them up."""

import dataclasses
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fedet.checks import whole
from fedet.compiler.eager import seeded_loss, with_state
from fedet.compiler.task import Task
from fedet.data.batch import InputSpec
from fedet.errors import ConfigError, ExportError, FedetWarning

_MOST_LENGTHS = 32
_IGNORED = -100
"""The target that PyTorch's losses leave out."""


def vary_lengths(task: Task, lengths: Any, pad: Any) -> None:
    """Mark the task's sequences, and bring its example to the greatest length."""
    if lengths is None:
        if pad is not None:
            raise ConfigError("pad has no effect without lengths, such as lengths=[32, 64, 128].")
        return
    if not isinstance(lengths, Iterable) or isinstance(lengths, str):
        raise ConfigError(f"lengths is {lengths!r:.80}, but must be a list such as [32, 64, 128].")
    sizes = tuple(sorted({whole("Each of lengths", length, 1) for length in lengths}))
    if not 0 < len(sizes) <= _MOST_LENGTHS:
        raise ConfigError(
            f"lengths has {len(sizes)} sizes, but takes 1 to {_MOST_LENGTHS}, since each is "
            "compiled apart. A batch is padded to the next one, so a few are enough."
        )
    candidates = [spec for spec in task.inputs if spec.batched and len(spec.shape) > 1]
    if not candidates:
        raise ExportError("lengths is for axis 1 of the inputs, but no input has such an axis.")
    sequences = [spec for spec in candidates if spec.shape[1] == candidates[0].shape[1]]
    values = _pad_values(sequences, pad)
    task.inputs = [
        dataclasses.replace(spec, lengths=sizes, pad=values[spec.name])
        if spec.name in values
        else spec
        for spec in task.inputs
    ]
    longest = task.at_length(sizes[-1])
    task.inputs, task.example = longest.inputs, longest.example


def _pad_values(sequences: list[InputSpec], pad: Any) -> dict[str, float]:
    values: dict[str, Any] = {}
    for spec in sequences:
        is_target = spec.name.split(".")[0] == "y" or spec.name.endswith(".labels")
        is_class = spec.dtype in ("int32", "int64") and not spec.name.endswith("mask")
        values[spec.name] = _IGNORED if is_target and is_class else 0
    if pad is not None and not isinstance(pad, Mapping):
        raise ConfigError(f"pad is {pad!r:.80}, but must be a dict such as {{'x': 0, 'y': -100}}.")
    for key, value in (pad or {}).items():
        names = [name for name in values if key in (name, name.partition(".")[2])]
        if not names or not isinstance(value, numbers.Real):
            raise ConfigError(
                f"pad has {key!r}: {value!r:.40}, but must give numbers to some of {list(values)}."
            )
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        values |= dict.fromkeys(names, number)
    return values


def at_each_length(task: Task) -> list[Task]:
    """From the longest."""
    lengths = next((spec.lengths for spec in task.inputs if spec.lengths), None)
    return [task.at_length(length) for length in reversed(lengths)] if lengths else [task]


def warn_if_padding_counts(task: Task) -> None:
    """Compare the loss of the example's first half with that of the same half, padded."""
    if (task.length or 0) < 2:
        return
    half = (task.length + 1) // 2
    short, padded = task.at_length(half).batch(task.batch_size), task.batch(task.batch_size)
    for spec, tensor in zip(task.inputs, padded, strict=True):
        if spec.pad is not None:
            tensor[:, half:] = spec.pad
    try:
        with with_state(task, {}, training=False):
            plain = seeded_loss(task, short)
    except Exception:
        return  # The model need take only the given lengths.
    values = {spec.name: spec.pad for spec in task.inputs if spec.lengths}
    try:
        with with_state(task, {}, training=False):
            loss = seeded_loss(task, padded)
    except Exception as error:
        change = f"makes PyTorch fail with {error!r:.160}"
    else:
        if not plain.isfinite() or torch.isclose(loss, plain, rtol=1e-4):
            return
        change = f"changes the example's loss from {plain.item():.4g} to {loss.item():.4g}"
    warnings.warn(
        f"Padding with {values} {change}. If examples differ in length, have the model and the "
        "loss mask the padding, or give other values as pad=.",
        FedetWarning,
        stacklevel=3,
    )
