"""The way back: a trained state into the user's PyTorch model."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from fedet.compiler.precision import is_encoded
from fedet.data.batch import cast
from fedet.data.source import as_array
from fedet.errors import DataError, StateError


def apply_state(model: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Copy a trainer's or a federation's state into ``model``, or raise and change nothing.

    Tied names follow their tensor. Frozen weights, which a state leaves out, stay as they are.

    Raises:
        StateError: A name or a shape is not the model's, a trainable parameter is missing, or a
            tensor cannot take its value.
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
    values: dict[int, tuple[str, torch.Tensor]] = {}
    for name in (name for name in state if name in tensors):
        try:
            value = _converted(name, state[name], tensors[name])
        except DataError as error:
            problems.append(str(error).rstrip("."))
            continue
        first, same = values.setdefault(id(tensors[name]), (name, value))
        if not torch.equal(same, value):
            problems.append(f"{name} is tied to {first}, but has other values")
    if problems:
        raise StateError("The state does not fit the model:\n- " + "\n- ".join(problems))
    _write({name: (tensors[name], value) for name, value in values.values()})


def _converted(name: str, value: Any, target: torch.Tensor) -> torch.Tensor:
    """A copy of ``value`` in the dtype of ``target``. Only floats may be rounded on the way."""
    if torch.nn.parameter.is_lazy(target) or target.is_meta:
        raise DataError(f"{name} has no memory in the model: it is lazy, or on the meta device")
    if is_encoded(target) or target.is_quantized:
        raise DataError(f"{name} is quantised in the model, so it cannot take plain values")
    array = as_array(name, value)
    if array.shape != target.shape:
        raise DataError(f"{name} has shape {array.shape}, not {tuple(target.shape)}")
    given = torch.from_numpy(cast(name, array, array.dtype.name))
    result = given.to(target.dtype, copy=True)
    fits = result.isfinite() if target.is_floating_point() else result.double() == given.double()
    if not fits.all():
        raise DataError(f"{name} holds {given[~fits][0].item()}, which {target.dtype} cannot hold")
    return result


def _write(pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each value into its tensor. If one fails, give the earlier ones their old values."""
    # Inference mode may also write to tensors that were made under it.
    with torch.inference_mode(), contextlib.ExitStack() as undo:
        for name, (tensor, value) in pairs.items():
            try:
                old = tensor.clone()
                tensor.copy_(value)
            except (RuntimeError, TypeError) as error:
                raise StateError(f"The model's {name} cannot be written to: {error}") from error
            undo.callback(tensor.copy_, old)
        undo.pop_all()
