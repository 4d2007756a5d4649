"""Eager PyTorch as the oracle, on given weights and given noise."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fedet.compiler.internals import TorchDispatchMode
from fedet.compiler.ir.graph import aten, flatten, substitute
from fedet.compiler.ops.random import FORMULAS
from fedet.compiler.task import Task

Arrays = dict[str, np.ndarray]
STEADY = 0.01
"""What `ConstantNoise` draws."""
_LARGE = 2**22


class SharedNoise(TorchDispatchMode):
    """Settles what PyTorch leaves open as a program does: the noise, and the order of ties."""

    def __init__(self, noise: Sequence[np.ndarray] | None, seed: int = 0) -> None:
        super().__init__()
        self._noise = None if noise is None else iter(noise)
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FORMULAS:
            return FORMULAS[func](self._draw, *args, **kwargs or {})
        if func in (aten.sort.default, aten.sort.stable):
            options = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            return aten.sort.stable(args[0], **options | {"stable": True})
        return func(*args, **kwargs or {})

    def _draw(self, distribution: str, shape: Sequence[int]) -> torch.Tensor:
        if self._noise is None:
            sample = torch.rand if distribution == "uniform" else torch.randn
            return sample(tuple(shape), generator=self._generator)
        return torch.from_numpy(next(self._noise)).view(tuple(shape))


class ConstantNoise(SharedNoise):
    """Noise that is the same whatever the shapes, and with which dropout drops nothing."""

    def __init__(self) -> None:
        super().__init__(None)

    def _draw(self, distribution: str, shape: Sequence[int]) -> torch.Tensor:
        return torch.full(tuple(shape), STEADY)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Compute each operator in float64. The weights stay float32, so no second model is held."""
    with _WideOperators(), _WideLayers():
        yield


class _WideLayers(TorchFunctionMode):
    """These functions compare their arguments' dtypes before any operator is reached."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv1d, torch.conv2d, torch.conv3d, torch.prelu):
            args, kwargs = _as(torch.float64, (args, kwargs))
        return func(*args, **kwargs or {})


class _WideOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._to_copy.default:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            dtype = getattr(args[0], "dtype", torch.float32)
            return func(args[0], *_as(dtype, args[1:]), **kwargs)
        if not any(isinstance(arg, torch.Tensor) for arg in flatten(args)):
            return func(*args, **kwargs)
        if func is aten.mm.default and args[1].numel() > _LARGE and args[1].is_floating_point():
            return _product_in_parts(*args)
        wide = _as(torch.float64, args)
        result = func(*wide, **_as(torch.float64, kwargs))
        if func is aten.native_batch_norm.default and args[3] is not None and args[5]:
            for running, updated in zip(args[3:5], wide[3:5], strict=True):  # Its schema omits it.
                running.copy_(updated)
        return result


def _product_in_parts(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """``a @ b`` in float64, with no whole float64 copy of ``b``."""
    width = max(_LARGE // len(b), 1)
    return torch.cat([a.double() @ columns.double() for columns in b.split(width, 1)], 1)


def _as(dtype: torch.dtype, tree: Any) -> Any:
    """``tree`` with its float32 and float64 tensors and dtypes as ``dtype``, if that is one."""
    floats = torch.float32, torch.float64
    if dtype not in floats:
        return tree
    tree = substitute(tree, lambda x: x.to(dtype) if x.dtype in floats else x, torch.Tensor)
    return substitute(tree, lambda given: dtype if given in floats else given, torch.dtype)


def shake(tensor: torch.Tensor, amount: float, rng: np.random.Generator) -> torch.Tensor:
    """``tensor``, with each fraction in it changed in place by up to ``amount`` of itself."""
    if tensor.is_floating_point():
        factor = torch.as_tensor(rng.random(tensor.shape, dtype=np.float32)).sub_(0.5)
        tensor.mul_(factor.mul_(tensor != tensor.round()).mul_(2 * amount).add_(1))
    return tensor


def shaken(task: Task, amount: float, rng: np.random.Generator) -> Task:
    """``task``, with its ``x`` and its frozen weights off by up to ``amount`` of themselves."""
    task = copy.copy(task)
    task.shaker = shaker = functools.partial(shake, amount=amount, rng=rng)
    task.example = {n: shaker(t.clone()) if n[0] == "x" else t for n, t in task.example.items()}
    return task


def with_rows(task: Task, rows: Sequence[int]) -> Task:
    """The same task, with these rows of the example."""
    task, pairs = copy.copy(task), zip(task.inputs, task.example.values(), strict=True)
    task.example = {spec.name: t[list(rows)] if spec.batched else t for spec, t in pairs}
    return task


def with_distinct_rows(task: Task) -> Task:
    """The same task, unless its rows are all alike, which would hide what they do to each other."""
    task, (name, x) = copy.copy(task), next(iter(task.example.items()))
    if x.is_floating_point() and (x == x[:1]).all():
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
        task.example = task.example | {name: (x + noise).to(x.dtype)}
    return task


@contextlib.contextmanager
def with_state(task: Task, state: Mapping[str, np.ndarray], *, training: bool) -> Iterator[None]:
    """Let the model hold copies of ``state``, and scratch copies of its other tensors."""
    tensors = task.tensors() | task.unregistered_tensors()
    originals = {name: tensor.data for name, tensor in tensors.items()}
    with task.running(training=training):
        try:
            for name, tensor in tensors.items():
                is_given = name in state
                tensor.data = torch.tensor(state[name]) if is_given else task.scratch(name, tensor)
                if task.shaker and not is_given and isinstance(tensor, torch.nn.Parameter):
                    tensor.data = task.shaker(tensor.data)
            yield
        finally:
            for name, tensor in tensors.items():
                tensor.data = originals[name]


def seeded_loss(task: Task, batch: Sequence[torch.Tensor], seed: int = 0) -> Any:
    """The loss of ``batch``, with random numbers that follow from ``seed``."""
    torch.default_generator.manual_seed(seed)
    with SharedNoise(None, seed):
        return task.call(batch)[0]


def failure(
    task: Task, batch: Sequence[torch.Tensor], *, training: bool = False
) -> Exception | None:
    """What PyTorch raises on ``batch``, in a training step or in eval mode."""
    try:
        with with_state(task, {}, training=training):
            loss = seeded_loss(task, batch)
            if training:
                torch.autograd.grad(loss, [*task.parameters.values()], allow_unused=True)
    except Exception as error:
        return error
    return None


def run_eager(
    task: Task,
    state: Mapping[str, np.ndarray],
    rows: int,
    noise: Sequence[np.ndarray] | None,
    *,
    training: bool,
) -> Arrays:
    """The loss and outputs, and in training the new buffers and the gradients, in that order."""
    with with_state(task, state, training=training):
        with SharedNoise(noise):
            loss, outputs = task.call(task.batch(rows))
        results = {"the loss": loss} | {f"output {name}": t for name, t in outputs.items()}
        if training:
            parameters = task.parameters
            results |= {f"buffer {n}": task.tensor(n) for n in state if n not in parameters}
            gradients = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
            results |= {
                f"the gradient of {n}": g for n, g in zip(parameters, gradients, strict=True)
            }
        return {name: t.detach().to_dense().numpy().copy() for name, t in results.items()}
