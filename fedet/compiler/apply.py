"""The way back: a trained state into the user's PyTorch model."""

from collections.abc import Mapping
from typing import Any

import torch

from fedet.data.batch import cast
from fedet.data.source import as_array
from fedet.errors import DataError, StateError


def apply_state(model: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Copy a trainer's or a federation's state into ``model``, or raise and change nothing.

    Tied names follow their tensor. Frozen weights, which a state leaves out, stay as they are.

    Raises:
        StateError: A name or a shape is not the model's, or a trainable parameter is missing.
    """
    if not isinstance(model, torch.nn.Module):
        raise StateError(f"apply_state takes a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(state, Mapping):
        raise StateError(f"A state maps names to arrays; got a {type(state).__name__}.")
    tensors: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors |= dict(model.named_buffers(remove_duplicate=False))
    given = {id(tensors[name]) for name in state if name in tensors}
    problems = [f"{name} is not in the model" for name in state if name not in tensors]
    problems += [
        f"{name} is trainable, but missing"
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and id(parameter) not in given
    ]
    values = {}
    for name in (name for name in state if name in tensors):
        try:
            array = as_array(name, state[name])
            values[name] = torch.from_numpy(cast(name, array, array.dtype.name))
        except DataError as error:
            problems.append(str(error).rstrip("."))
            continue
        if array.shape != tensors[name].shape:
            problems.append(f"{name} has shape {array.shape}, not {tuple(tensors[name].shape)}")
    if problems:
        raise StateError("The state does not fit the model:\n- " + "\n- ".join(problems))
    with torch.no_grad():
        for name, value in values.items():
            tensors[name].copy_(value)
