"""A model's large frozen weights: which they are, their rounding to int8, and their base."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedet.compiler.eager import run_eager
from fedet.compiler.ir.frozen import is_mapped
from fedet.compiler.ir.graph import Node
from fedet.compiler.precision import is_encoded
from fedet.compiler.task import FrozenWeight, Task, dtype_name
from fedet.errors import ConfigError, FedetWarning
from fedet.program.base import ALIGNMENT, Base, BaseSpec, BaseTensor
from fedet.program.manifest import Rounding

_FEWEST_ELEMENTS = 1024
_WORTH_MAPPING = 8 * 2**20
"""Fewer bytes of float32 weights than this stay constants of the methods."""
_WORTH_PACKING = 2**14
_LEAST_COSINE = 0.95
_OVERREAD = 128  # XNNPACK may read a little past a tensor's end.


def set_aside(
    task: Task, buffers: Collection[str], *, quantize: bool, pack: bool | None
) -> Rounding | None:
    """Fill ``task.frozen`` or ``task.packed``. If that rounds a weight, say what it changed."""
    tensors = task.tensors()
    given = {
        name: parameter
        for name, parameter in task.model.named_parameters()
        if name not in task.parameters and name not in buffers and _is_large(tensors[name])
    }
    ready = {name: form for name in given if (form := _int8_form(given[name], tensors[name]))}
    rest = [name for name in given if name not in ready]
    if quantize and not given:
        raise ConfigError(
            f"quantize is for frozen matrices of {_FEWEST_ELEMENTS} values or more, and the model "
            "has none. Freeze weights with requires_grad_(False), or leave quantize out."
        )
    size = sum(tensors[name].nbytes for name in rest)
    if pack or not (quantize or ready or size >= _WORTH_MAPPING):
        # Each length has products of its own, and each product packs a copy of its own.
        lengths = max(len(spec.lengths or [None]) for spec in task.inputs)
        if pack or (pack is None and size * lengths < _WORTH_MAPPING and not task.recompute):
            uses = Counter(id(p) for _, p in task.model.named_parameters(remove_duplicate=False))
            task.packs = True
            untied = (name for name, parameter in given.items() if uses[id(parameter)] == 1)
            task.packed = [name for name in untied if tensors[name].numel() > _WORTH_PACKING]
        return None
    with _RightOperands() as right:
        before = _step(task) if quantize and rest else None
    for name in given:
        by_column, plain = id(tensors[name]) in right.seen, tensors.pop(name).detach().contiguous()
        weight = ready.get(name) or (_rounded(plain, by_column) if quantize else None)
        task.freeze(name, weight or FrozenWeight(plain))
    return None if before is None else _compared(before, _step(task))


def _is_large(tensor: Tensor) -> bool:
    is_matrix = tensor.dtype == torch.float32 and tensor.dim() > 1
    return is_matrix and tensor.numel() >= _FEWEST_ELEMENTS and bool(tensor.sum().isfinite())


class _RightOperands(TorchFunctionMode):
    """Notes the matrices in ``x @ weight``, whose outputs are columns and not rows."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(func, "__name__", "").strip("_") in ("matmul", "mm", "addmm")
        if is_product and isinstance(args[-1], nn.Parameter) and args[-1].dim() == 2:
            self.seen.add(id(args[-1]))
        return func(*args, **kwargs or {})


def _rounded(weight: Tensor, by_column: bool) -> FrozenWeight:
    """With a scale for each output. One for each input would suffer from large activations."""
    sizes = weight.abs()
    peak = sizes.amax(0 if by_column else list(range(1, weight.dim())), keepdim=True)
    scale = (peak / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return FrozenWeight(torch.div(weight, scale, out=sizes).round_().to(torch.int8), scale)


def _int8_form(encoded: Tensor, plain: Tensor) -> FrozenWeight | None:
    """The values and scales that a quantised tensor, such as torchao's, already holds."""
    parts = list(_inner_tensors(encoded))
    for values in (p for p in parts if p.dtype == torch.int8 and p.shape == plain.shape):
        for scale in (p for p in parts if p.is_floating_point() and p.numel() in (1, len(plain))):
            scale = scale.float().reshape(-1, *(1,) * (plain.dim() - 1))
            if torch.allclose(values * scale, plain, torch.finfo(encoded.dtype).eps, 0):
                return FrozenWeight(values.detach().contiguous(), scale.detach())
    return None


def _inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    for name in tensor.__tensor_flatten__()[0] if is_encoded(tensor) else ():  # type: ignore[attr-defined]
        yield from _inner_tensors(inner) if is_encoded(inner := getattr(tensor, name)) else [inner]


def _step(task: Task) -> tuple[float, np.ndarray]:
    """The example's loss, and all its gradients in a row."""
    results = run_eager(task, {}, task.batch_size, None, training=True)
    gradients = list(results.values())[-len(task.parameters) :]
    return results["the loss"].item(), np.concatenate([g.ravel() for g in gradients], dtype=float)


def _compared(before: tuple[float, np.ndarray], after: tuple[float, np.ndarray]) -> Rounding:
    norms = float(np.linalg.norm(before[1]) * np.linalg.norm(after[1]))
    rounding = Rounding(before[0], after[0], float(before[1] @ after[1]) / norms if norms else 1.0)
    if not rounding.cosine >= _LEAST_COSINE:
        message = f"With int8 weights {rounding}. This model may train badly; leave quantize out."
        warnings.warn(message, FedetWarning, stacklevel=5)
    return rounding


def build_base(task: Task, nodes: Iterable[Node]) -> tuple[Base, BaseSpec, list[str]] | None:
    """The base for the mapped inputs among ``nodes``, and the key of each of its tensors.

    The weights stand in the order of their own digests. So the base does not depend on what the
    model calls them, and equal ones are stored once.
    """
    inputs = {n.args[0]: n.value for n in nodes if is_mapped(n) and n.value is not None}
    if not inputs:
        return None
    wholes = [weight.values for weight in task.frozen.values()]
    starts = np.array([whole.data_ptr() for whole in wholes])
    ends = starts + [whole.nbytes for whole in wholes]
    owners = {
        key: int(np.argmax((starts <= part.data_ptr()) & (ends >= part.data_ptr() + part.nbytes)))
        for key, part in inputs.items()
    }
    raw = {i: wholes[i].numpy().reshape(-1).view(np.uint8) for i in set(owners.values())}
    digests = {i: hashlib.sha256(content.data).digest() for i, content in raw.items()}
    contents, offsets, size = {digests[i]: raw[i] for i in raw}, {}, 0
    for digest in sorted(contents):
        offsets[digest] = size
        size += len(contents[digest]) + -len(contents[digest]) % ALIGNMENT
    data = np.zeros(size + _OVERREAD, np.uint8)
    for digest, offset in offsets.items():
        data[offset : offset + len(contents[digest])] = contents[digest]
    tensors = {
        key: BaseTensor(
            offsets[digests[owners[key]]] + part.data_ptr() - int(starts[owners[key]]),
            tuple(part.shape),
            dtype_name(part.dtype),
        )
        for key, part in inputs.items()
    }
    base = Base(data, hashlib.sha256(data.data).hexdigest())
    return base, BaseSpec(base.digest, base.size, tuple(tensors.values())), list(tensors)
