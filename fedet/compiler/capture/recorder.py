"""Builds a graph from the ATen operators that PyTorch runs on shape-only tensors."""

import traceback
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fedet.compiler.ops
from fedet.compiler.backend.kernels import kernel_for
from fedet.compiler.capture.batch_size import BatchSize
from fedet.compiler.capture.layers import Layers
from fedet.compiler.capture.memory import Storage, Window
from fedet.compiler.internals import (
    FakeTensor,
    TorchDispatchMode,
    real_tensors,
)
from fedet.compiler.ir.graph import UNSUPPORTED, Graph, aten, evaluate, flatten, substitute
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.fallback import call_kernel
from fedet.compiler.ops.random import FORMULAS, noise_input
from fedet.compiler.ops.registry import DECOMPOSITIONS, RULES, Result
from fedet.compiler.ops.shapes import cast

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_TWINS: dict[str, Any] = {"convert_element_type": torch.Tensor.to, "copy_to": torch.Tensor.copy_}
_READS_DATA = (
    "turns a tensor's value into a Python value, so the computation depends on the data. Keep it "
    "a tensor, and use torch.where in place of `if`"
)
_SHAPE_FROM_DATA = (
    "gives a shape that depends on the data. Keep the shape fixed, and multiply by a mask or use "
    "torch.where"
)
_NO_KERNEL = "has no ExecuTorch kernel. Build it from other operators, or move it out of the model"


class Refusal(BaseException):
    """Tracing cannot go on. The recorder's ``problems`` say why."""


class Recorder(TorchDispatchMode):
    """Lowers each operator by a rule, an ExecuTorch kernel or a decomposition, in that order."""

    def __init__(self, batch: BatchSize, layers: Layers) -> None:
        super().__init__()
        self.graph = Graph(batch.sizes)
        self.problems: list[str] = []
        self.overwritten: list[torch.Tensor] = []
        """Real tensors, such as buffers, that the model wrote to."""
        self._batch, self._layers = batch, layers
        self._stack: list[Any] = []  # The model's own operator, then those it decomposes into.
        self._failed: Any = None  # The model's operator that the latest exception came through.
        self._storages: dict[Any, Storage] = {}
        self._stand_ins: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self._real: dict[Any, torch.Tensor] = {}

    def declare(self, real: torch.Tensor, value: Value) -> torch.Tensor:
        """Let a real tensor hold ``value`` in the trace. Its own memory is never touched."""
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype)
        if fake.untyped_storage().nbytes() != real.nbytes:
            fake = torch.empty(real.shape, dtype=real.dtype)
        self._stand_ins[_identity(real)] = real, fake
        self._real[fake.untyped_storage()] = real
        self.bind(fake, value)
        return fake

    def bind(self, fake: torch.Tensor, value: Value) -> None:
        window = self._window(fake)
        if (value.shape, value.dtype) != (window.shape, fake.dtype):
            raise NotImplementedError(f"a rewrite gave {value.shape} in place of {window.shape}")
        self._storages.setdefault(fake.untyped_storage(), Storage(window)).views[window] = value

    def read(self, tensor: torch.Tensor) -> Value:
        fake = self._fake(tensor)
        value = self._storages[fake.untyped_storage()].read(self._window(fake))
        if value.dtype != fake.dtype:
            raise NotImplementedError("a view with another dtype")
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler") or func.__name__.startswith(("sym_", "is_")):
            return func(*args, **kwargs)
        self._batch.confirm()
        self.graph.origin = self._layers.current
        fakes, options = substitute((args, kwargs), self._fake, torch.Tensor)
        self._stack.append(func)
        try:
            result, self._failed = self._record(func, fakes, options), None
        except Exception:
            self._failed = func
            raise
        finally:
            self._stack.pop()
        return args[0] if fakes and result is fakes[0] and func._schema.is_mutable else result

    def _record(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        with self:
            if func in FORMULAS:
                return FORMULAS[func](self._draw, *args, **kwargs)
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result  # An operator that is defined by others, such as reshape.
        if torch.Tag.data_dependent_output in func.tags:
            return self._python_value(func, args)
        if torch.Tag.inplace_view in func.tags:
            self.read(args[0])
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if torch.Tag.dynamic_output_shape in func.tags and _selects_by_data(func, args):
            self.problems.append(self._problem(_SHAPE_FROM_DATA))
            raise Refusal
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._lower(func, args, kwargs, self._unsupported)
        if func in RULES and (result := self._lower(func, args, kwargs, _by_rule)) is not None:
            return result
        if func.is_view:
            copy = _copying(func)  # Without one, `read` works the view out from its strides.
            return (
                self._lower(func, args, kwargs, partial(call_kernel, copy))
                if copy
                else func(*args, **kwargs)
            )
        if kernel_for(func):
            return self._lower(func, args, kwargs, partial(call_kernel, func))
        # PyTorch's decompositions end in "prims", which mostly have an ATen twin.
        is_new = self._stack.count(func) == 1
        twin = func.namespace == "prims" and _TWINS.get(name, getattr(torch, name, None))
        if is_new and (decomposition := twin or DECOMPOSITIONS.get(func)):
            with self:
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        return self._lower(func, args, kwargs, self._unsupported)

    def _lower(self, func: Any, args: list[Any], kwargs: dict[str, Any], lowering: Any) -> Any:
        """Bind what ``lowering`` makes to PyTorch's own results. Gives None if it declines."""
        result = func(*args, **kwargs)
        self._batch.confirm()
        fakes = list(result) if isinstance(result, list | tuple) else [result]
        outs = [
            None if fake is None else Result(self.graph, func, self._window(fake).shape, fake.dtype)
            for fake in fakes
        ]
        operands, options = substitute((args, kwargs), self._operand, torch.Tensor | _SYMBOLIC)
        if (values := lowering(outs, operands, options)) is NotImplemented:
            return None
        values = [values] if isinstance(values, Value) else values
        for fake, value in zip(fakes, values, strict=True):
            if fake is not None:
                self.bind(fake, value)
        return result

    def _in_place(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target = kwargs.pop("out", args[0])
        family = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        if func is aten.copy_.default:
            result = args[1]
        elif family is None or (family is func.overloadpacket and target is args[0]):
            self.problems.append(self._problem(_NO_KERNEL))
            return target
        else:
            with self:
                result = family(*args, **kwargs)
        storage, window = target.untyped_storage(), self._window(target)
        value = cast(self.read(result), target.dtype).expand(*window.shape)
        self._storages[storage].write(window, value)
        if storage in self._real:
            self.overwritten.append(self._real[storage])
        return target

    def _python_value(self, func: Any, args: list[Any]) -> Any:
        values = substitute(args, self.read, torch.Tensor)
        if all(v.dense().known for v in flatten(values) if isinstance(v, Value)):
            constants = substitute(values, lambda value: evaluate(value.dense()), Value)
            with real_tensors():
                return func(*constants)
        self.problems.append(self._problem(_READS_DATA))
        if len(self.problems) > 50:  # The guess below may keep a loop going.
            raise Refusal
        is_test = func is not aten._local_scalar_dense.default or args[0].dtype == torch.bool
        return False if is_test else 1.0 if args[0].is_floating_point() else 1

    def _unsupported(self, outs: list[Result], operands: list[Any], _: Any) -> list[Any]:
        nodes = [value.node for value in flatten(operands) if isinstance(value, Value)]
        args = (self._problem(_NO_KERNEL), nodes)
        return [o and Value.of(self.graph.add(UNSUPPORTED, args, o.shape, o.dtype)) for o in outs]

    def failure(self, error: Exception) -> str:
        """The problem behind an exception that ended the trace."""
        if self._failed is not None:
            what = f"{self._failed.overloadpacket} cannot be compiled in this form ({error!r:.200})"
            what += ". Build it from other operators, with fixed shapes"
        elif isinstance(error, NotImplementedError):
            what = f"this cannot be compiled: {error}"
        else:
            what = f"tracing failed with {error!r:.200}. Use only tensor operators, and not NumPy"
        place = _users_line(traceback.extract_tb(error.__traceback__))
        return f"{self._layers.current}: {what}.{place}"

    def _problem(self, reason: str) -> str:
        place = _users_line(traceback.extract_stack())
        return f"{self.graph.origin}: {self._stack[0].overloadpacket} {reason}.{place}"

    def _draw(self, distribution: str, shape: Any) -> torch.Tensor:
        fake = torch.empty(shape)
        self.bind(fake, noise_input(self.graph, distribution, self._window(fake).shape))
        return fake

    def _operand(self, argument: Any) -> Any:
        is_tensor = isinstance(argument, torch.Tensor)
        return self.read(argument) if is_tensor else self._batch.resolve(argument)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if _identity(tensor) in self._stand_ins:
            return self._stand_ins[_identity(tensor)][1]
        return self.declare(tensor, Value.of(self.graph.constant(tensor)))

    def _window(self, fake: torch.Tensor) -> Window:
        resolve = self._batch.resolve
        shape = tuple(map(resolve, fake.shape))
        strides = tuple(
            0 if n == 1 else resolve(s) for n, s in zip(shape, fake.stride(), strict=True)
        )
        return Window(shape, strides, resolve(fake.storage_offset()))


def _users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line, within the model or the loss, that is neither PyTorch's nor fedet's."""
    ours, theirs, found = str(Path(fedet.__file__).parent), str(Path(torch.__file__).parent), None
    for frame in frames:
        if frame.name == "_run" and frame.filename.startswith(ours):
            found = ""
        elif found is not None and not frame.filename.startswith((ours, theirs, "<frozen")):
            found = f" See {Path(frame.filename).name}, line {frame.lineno}."
    return found or ""


def _identity(real: torch.Tensor) -> Any:
    return real.untyped_storage(), real.storage_offset(), real.shape, real.stride(), real.dtype


def _selects_by_data(func: Any, args: list[Any]) -> bool:
    if func is not aten.index.Tensor:
        return True
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])


def _copying(view: Any) -> Any:
    family = getattr(aten, f"{view.overloadpacket.__name__}_copy", None)
    copy = getattr(family, view._overloadname, None)
    return copy if copy and family is not aten.as_strided_copy and kernel_for(copy) else None


def _by_rule(outs: list[Result], operands: list[Any], options: dict[str, Any]) -> Any:
    first = next(filter(None, outs))
    return RULES[first.op](first, *operands, **options)
