"""Whether a table's whole numbers are quantities or indices, which only the model can tell."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from fedet.compiler.dry_run import unreadable_tensors
from fedet.compiler.eager import SharedNoise, with_state
from fedet.compiler.task import Task, dtype_name

Dtypes = Mapping[str, torch.dtype]


def settle_dtypes(task: Task) -> None:
    """Give the arrays of a table the dtypes that the model and the loss take them in.

    A table's dtypes follow from the cells that it happens to hold. So a column becomes float32
    wherever that gives the same result, and int64 where PyTorch needs that.
    """
    whole = [
        name
        for name, tensor in task.example.items()
        if not tensor.is_floating_point() or torch.equal(tensor, tensor.round())
    ]
    if not (any(spec.columns for spec in task.inputs) and whole) or unreadable_tensors(task):
        return
    run = functools.cache(functools.partial(_results, task))

    def results(dtypes: Dtypes) -> list[torch.Tensor]:
        return run(tuple(dtypes.get(name, t.dtype) for name, t in task.example.items()))

    kinds = (None, torch.float32, torch.int64)
    by_side = (dict(zip("xy", pair, strict=True)) for pair in itertools.product(kinds, kinds))
    trials = [{name: kind for name in whole if (kind := side[name[0]])} for side in by_side]
    floats = dict.fromkeys(whole, torch.float32)
    integers = {name: torch.int64 for name in whole if not task.example[name].is_floating_point()}
    trials += [integers | {name: torch.float32} for name in whole]
    trials += [floats | {name: torch.int64} for name in whole]
    if (chosen := next((dtypes for dtypes in trials if results(dtypes)), None)) is None:
        return  # The dry run says what fails.
    for spec in (spec for spec in task.inputs if spec.name in whole):
        own, name = task.example[spec.name].dtype, spec.name
        is_label = spec.classes or (name[0] == "y" and task.accuracy_of)
        is_cells = spec.shape[1:] in ((), (len(spec.columns or ()),))  # Not tokens or an image.
        if results(trial := chosen | {name: own}):
            chosen = trial
        if name in integers and is_cells and not is_label:
            before, after = results(chosen), results(trial := chosen | {name: torch.float32})
            if len(before) == len(after) and all(map(_agree, before, after)):
                chosen = trial
    for i, spec in enumerate(task.inputs):
        if dtype := chosen.get(spec.name):
            tensor = task.example[spec.name] = task.example[spec.name].to(dtype)
            sample = 0 if dtype.is_floating_point else max(int(tensor.min()), 0)
            task.inputs[i] = dataclasses.replace(spec, dtype=dtype_name(dtype), sample=sample)


def _results(task: Task, dtypes: tuple[torch.dtype, ...]) -> list[torch.Tensor]:
    """How often floats were cut to whole numbers, the loss and the outputs' sizes, or nothing."""
    batch = [t.to(dtype, copy=True) for t, dtype in zip(task.example.values(), dtypes, strict=True)]
    try:
        with with_state(task, {}, training=task.has_loss), _Cuts() as cuts:
            loss, outputs = task.call(batch)
            if loss.requires_grad:  # Some losses mind the dtype only in their backward pass.
                torch.autograd.grad(loss, [*task.parameters.values()], allow_unused=True)
            sums = [output.detach().double().abs().sum() for output in outputs.values()]
            return [torch.tensor(cuts.count), loss.detach(), *sums]
    except Exception:
        return []


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-6, 0)


class _Cuts(SharedNoise):
    """Counts calls such as ``x.long()``, which show that ``x`` is an index."""

    def __init__(self) -> None:
        super().__init__(None)
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten._to_copy.default:
            self.count += args[0].is_floating_point() and not result.is_floating_point()
        return result
