"""Builds a graph from the ATen operators that PyTorch runs on shape-only tensors."""

import traceback
from functools import partial
from typing import Any, NamedTuple

import torch

from fedet.compiler.backend.kernels import kernel_for
from fedet.compiler.capture.batch_size import BatchSize
from fedet.compiler.capture.layers import Layers
from fedet.compiler.capture.memory import Storage, Window
from fedet.compiler.capture.refusals import (
    NO_KERNEL,
    READS_DATA,
    SHAPE_FROM_DATA,
    Call,
    explain,
    users_line,
)
from fedet.compiler.internals import (
    FakeTensor,
    TorchDispatchMode,
    decomposition_table,
    real_tensors,
)
from fedet.compiler.ir.graph import UNSUPPORTED, Graph, aten, evaluate, flatten, substitute
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.fallback import call_kernel
from fedet.compiler.ops.precision import lower_in_float32
from fedet.compiler.ops.random import FORMULAS, noise_input
from fedet.compiler.ops.registry import DECOMPOSITIONS, RULES, Result
from fedet.compiler.ops.shapes import cast

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_TWINS: dict[str, Any] = {"convert_element_type": torch.Tensor.to, "copy_to": torch.Tensor.copy_}


class Refusal(BaseException):
    """Tracing cannot go on. The recorder's ``problems`` say why."""


class Lowered(NamedTuple):
    """A ``call`` on `Value`s and its ``results``, made for the model's own call in ``layer``."""

    layer: str
    own: Call
    call: Call
    results: list[Value | None]


class Recorder(TorchDispatchMode):
    """Lowers an operator by our decomposition, a rule, a kernel or PyTorch's decomposition."""

    def __init__(self, batch: BatchSize, layers: Layers) -> None:
        super().__init__()
        self.graph = Graph(batch.sizes)
        self.problems: list[str] = []
        self.overwritten: list[torch.Tensor] = []
        """Real tensors, such as buffers, that the model wrote to."""
        self._batch, self._layers = batch, layers
        self._stack: list[Call] = []  # The model's own call, then those it decomposes into.
        self._failed: Call | None = None  # The model's call that the latest exception came through.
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
        if self.graph.backward_start is not None and torch.is_grad_enabled():
            self.graph.forget_forward()  # A checkpointed layer runs its forward pass again.
        fakes, options = substitute((args, kwargs), self._fake, torch.Tensor)
        self._stack.append(Call(func, fakes, dict(options)))
        try:
            result, self._failed = self._record(func, fakes, options), None
        except Exception:
            self._failed = self._stack[-1]
            raise
        finally:
            self._stack.pop()
        return args[0] if fakes and result is fakes[0] and func._schema.is_mutable else result

    def _record(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        is_new = sum(call.op is func for call in self._stack) == 1
        with self:
            if func in FORMULAS:
                return FORMULAS[func](self._draw, *args, **kwargs)
            ours = DECOMPOSITIONS.get(func) if is_new else None
            if ours and (result := ours(*args, **kwargs)) is not NotImplemented:
                return result
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result  # An operator that is defined by others, such as reshape.
        if torch.Tag.data_dependent_output in func.tags:
            return self._python_value(func, args)
        if torch.Tag.inplace_view in func.tags:
            self.read(args[0])
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if not func._schema.returns:  # An assertion on values, which a program cannot make.
            return None
        if torch.Tag.dynamic_output_shape in func.tags and _selects_by_data(func, args):
            self.problems.append(self._problem(SHAPE_FROM_DATA))
            raise Refusal
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._lower(func, args, kwargs, self._unsupported)
        if func in RULES and (result := self._lower(func, args, kwargs, _by_rule)) is not None:
            return result
        if torch.Tag.view_copy in func.tags and (view := _viewing(func)):
            with self:
                return substitute(view(*args, **kwargs), torch.clone, torch.Tensor)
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
        twin = func.namespace == "prims" and _TWINS.get(name, getattr(torch, name, None))
        if is_new and (decomposition := twin or decomposition_table.get(func)):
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
        self._batch.require(*(size for out in outs if out for size in out.shape))
        operands, options = substitute((args, kwargs), self._operand, torch.Tensor | _SYMBOLIC)
        if (values := lower_in_float32(lowering, outs, operands, options)) is NotImplemented:
            return None
        for fake, value in zip(fakes, values, strict=True):
            if fake is not None:
                self.bind(fake, value)
        results = [value if out else None for out, value in zip(outs, values, strict=True)]
        call = Call(func, operands, options)
        self.graph.lowered.append(Lowered(self.graph.origin, self._stack[0], call, results))
        return result

    def _in_place(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target = kwargs.pop("out", args[0])
        name = func.overloadpacket.__name__  # Such as add_, or __irshift__.
        name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
        family = getattr(aten, name, None)
        if func is aten.copy_.default:
            result = args[1]
        elif family is None or (family is func.overloadpacket and target is args[0]):
            self.problems.append(self._problem(NO_KERNEL))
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
        self.problems.append(self._problem(READS_DATA))
        if len(self.problems) > 50:  # The guess below may keep a loop going.
            raise Refusal
        is_test = func is not aten._local_scalar_dense.default or args[0].dtype == torch.bool
        return False if is_test else 1.0 if args[0].is_floating_point() else 1

    def _unsupported(self, outs: list[Result], operands: list[Any], _: Any) -> list[Any]:
        nodes = [value.node for value in flatten(operands) if isinstance(value, Value)]
        args = (self._problem(NO_KERNEL), nodes)
        return [o and Value.of(self.graph.add(UNSUPPORTED, args, o.shape, o.dtype)) for o in outs]

    def failure(self, error: Exception) -> str:
        """The problem behind an exception that ended the trace."""
        layer, place = self._layers.current, users_line(traceback.extract_tb(error.__traceback__))
        if self._failed is not None:
            why = f"cannot be compiled in this form ({error!r:.200})"
            way = "Build it from other operators, with fixed shapes"
            return explain(layer, [self._failed], (why, way), place)
        if isinstance(error, NotImplementedError):
            what = f"this cannot be compiled: {error}"
        else:
            what = f"tracing failed with {error!r:.200}. A traced tensor has a shape but no values"
            if "numpy" in str(error).lower():
                what += ", so use tensor operators and not NumPy"
        return f"{layer}: {what}.{place}"

    def _problem(self, reason: tuple[str, str]) -> str:
        place = users_line(traceback.extract_stack())
        return explain(self.graph.origin, self._stack, reason, place)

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


def _viewing(copy: Any) -> Any:
    family = getattr(aten, copy.overloadpacket.__name__.removesuffix("_copy"), None)
    return getattr(family, copy._overloadname, None)


def _by_rule(outs: list[Result], operands: list[Any], options: dict[str, Any]) -> Any:
    first = next(filter(None, outs))
    return first.graph.rules.get(first.op, RULES[first.op])(first, *operands, **options)
