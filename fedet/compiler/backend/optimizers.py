"""The optimisers of ``torch.optim`` as methods, which step the tensors that they are given.

Each takes its settings, then the parameters, their gradients and its own state, and changes the
last three in place. So a host passes the outputs of ``forward``, and no weight exists twice.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from fedet.compiler.backend import xnnpack
from fedet.compiler.backend.arena import aligned
from fedet.compiler.backend.code import Code
from fedet.compiler.backend.container import Container, tensor_value
from fedet.compiler.ir.graph import INPUT, Graph, aten
from fedet.program.manifest import ADAM, SETTINGS, SGD

_CELL = aligned(1)
_WORTH_DELEGATING = 2048
"""From this many elements, XNNPACK's quicker kernels make up for its slower calls."""


def emit_optimizers(
    container: Container, shapes: Sequence[tuple[int, ...]], used: Sequence[bool], *, delegate: bool
) -> None:
    """Add both methods for parameters of ``shapes``. Only those that are ``used`` move."""
    for name, emit, states in ((SGD, _sgd, 1), (ADAM, _adam, 2)):
        code = _InPlace(container, SETTINGS[name], delegate)
        groups = [
            [code.add(tensor_value(s, torch.float32)) for s in shapes] for _ in range(2 + states)
        ]
        each = zip(*groups, strict=True)
        emit(
            code,
            code.settings,
            [tensors for tensors, moves in zip(each, used, strict=True) if moves],
        )
        inputs = [code.given, *(tensor for group in groups for tensor in group)]
        code.finish(container, name, inputs, [], code.arena + _CELL)


def _sgd(code: "_InPlace", s: SimpleNamespace, tensors: list[tuple[int, ...]]) -> None:
    decays, has_momentum, nesterov = map(code.is_positive, (s.weight_decay, s.momentum, s.nesterov))
    # The first velocity is the whole gradient.
    damped = code.is_positive(code.times(s.dampening, code.minus(s.step, code.literal(1.0))))
    undamped, descent = code.from_one(s.dampening), code.minus(code.literal(0.0), s.lr)
    is_plain, is_heavy = code.is_zero(s.momentum), code.is_zero(s.nesterov)
    code.as_tensors(descent, undamped, s.momentum)
    for weight, gradient, velocity in tensors:
        with code.only_if(decays):
            code.sum(gradient, gradient, weight, s.weight_decay)
        with code.only_if(is_plain):
            code.sum(weight, weight, gradient, descent, spare=gradient)
        with code.only_if(has_momentum):
            with code.only_if(damped):
                code.scale(gradient, undamped)
            code.sum(velocity, gradient, velocity, s.momentum, spare=velocity)
            with code.only_if(is_heavy):
                code.sum(weight, weight, velocity, descent, spare=gradient)
            with code.only_if(nesterov):
                code.sum(gradient, gradient, velocity, s.momentum)
                code.sum(weight, weight, gradient, descent, spare=gradient)


def _adam(code: "_InPlace", s: SimpleNamespace, tensors: list[tuple[int, ...]]) -> None:
    shrinks = code.is_positive(code.times(s.weight_decay, s.decoupled))
    decays = code.is_positive(code.times(s.weight_decay, code.from_one(s.decoupled)))
    shrinking = code.from_one(code.times(s.lr, s.weight_decay))
    rest1, rest2 = code.from_one(s.beta1), code.from_one(s.beta2)
    correction = code.power(code.from_one(code.power(s.beta2, s.step)), code.literal(0.5))
    bias = code.minus(code.power(s.beta1, s.step), code.literal(1.0))
    descent = code.over(code.times(s.lr, correction), bias)
    eps, rest = code.times(s.eps, correction), code.over(rest2, code.times(rest1, rest1))
    code.as_tensors(shrinking, s.beta1, s.beta2, rest1, rest, descent, eps)
    for weight, gradient, mean, square in tensors:
        with code.only_if(shrinks):
            code.scale(weight, shrinking)
        with code.only_if(decays):
            code.sum(gradient, gradient, weight, s.weight_decay)
        code.scale(gradient, rest1)  # `rest` takes this factor out of the square again.
        code.sum(mean, gradient, mean, s.beta1, spare=mean)
        code.apply(aten.mul.Tensor, gradient, gradient, gradient)
        code.scale(gradient, rest)
        code.sum(square, gradient, square, s.beta2, spare=square)
        code.apply(aten.sqrt.default, gradient, square)
        code.apply(aten.add.Tensor, gradient, gradient, code.tensors[eps])
        code.apply(aten.div.Tensor, gradient, mean, gradient)
        code.sum(weight, weight, gradient, descent, spare=gradient)


class _InPlace(Code):
    """Arithmetic on the settings, which ExecuTorch takes only as a tensor, and on whole tensors."""

    def __init__(self, container: Container, names: Sequence[str], delegate: bool) -> None:
        super().__init__()
        self._container, self._may_delegate = container, delegate
        self.tensors: dict[int, int] = {}
        self.arena = _CELL
        self.given = self.add(tensor_value((len(names),), torch.float64))
        self._cell = self.add(tensor_value((), torch.float64, offset=0))
        self.settings = SimpleNamespace(**{name: self._read(i) for i, name in enumerate(names)})

    def _read(self, position: int) -> int:
        args = [self.given, self.literal(0), self.literal(position), self._cell, self._cell]
        self.call("aten::select_copy.int_out", args)
        return self.scalar("aten::_local_scalar_dense", self._cell)

    def power(self, base: int, exponent: int) -> int:
        self.call("aten::scalar_tensor.out", [base, self._cell, self._cell])
        self.call("aten::pow.Tensor_Scalar_out", [self._cell, exponent, self._cell, self._cell])
        return self.scalar("aten::_local_scalar_dense", self._cell)

    def times(self, a: int, b: int) -> int:
        return self.scalar("executorch_prim::mul.Scalar", a, b)

    def over(self, a: int, b: int) -> int:
        return self.scalar("executorch_prim::truediv.Scalar", a, b)

    def minus(self, a: int, b: int) -> int:
        return self.scalar("executorch_prim::sub.Scalar", a, b)

    def from_one(self, a: int) -> int:
        return self.minus(self.literal(1.0), a)

    def is_positive(self, a: int) -> int:
        return self.scalar("executorch_prim::gt.Scalar", a, self.literal(0.0))

    def is_zero(self, a: int) -> int:
        return self.scalar("executorch_prim::eq.Scalar", a, self.literal(0.0))

    def as_tensors(self, *numbers: int) -> None:
        """Put each number in `tensors`, in the form in which XNNPACK takes it."""
        for number in numbers:
            cell = self.add(tensor_value((), torch.float32, offset=self.arena))
            self.call("aten::scalar_tensor.out", [number, cell, cell])
            self.tensors[number], self.arena = cell, self.arena + _CELL

    def sum(self, out: int, a: int, b: int, factor: int, spare: int | None = None) -> None:
        """``out = a + factor * b``. XNNPACK needs a ``spare`` tensor for the product."""
        if spare is None or not self._delegates_for(out):
            self.call("aten::add.out", [a, b, factor, out, out])
        else:
            self.apply(aten.mul.Tensor, spare, b, self.tensors[factor])
            self.apply(aten.add.Tensor, out, a, spare)

    def scale(self, tensor: int, factor: int) -> None:
        self.apply(aten.mul.Tensor, tensor, tensor, self.tensors[factor])

    def apply(self, op: Any, out: int, *operands: int) -> None:
        """``out = op(*operands)``, element by element."""
        if self._delegates_for(out):
            self.delegate(self._container.blob(_one_operator(op, len(operands))), [*operands, out])
        else:
            alpha = [self.literal(1.0)] if op is aten.add.Tensor else []
            self.call(f"{op._schema.name}.out", [*operands, *alpha, out, out])

    def _delegates_for(self, tensor: int) -> bool:
        sizes = self.values[tensor].sizes
        is_large = math.prod(sizes) >= _WORTH_DELEGATING
        return self._may_delegate and is_large and len(sizes) <= xnnpack.MAX_RANK

    @contextlib.contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        skip = self.skip_unless(condition)
        yield
        self.land(skip)


def _one_operator(op: Any, count: int) -> bytes:
    """A graph that serves every shape, since XNNPACK takes the shapes from each call."""
    graph = Graph((1,))
    operands = [graph.add(INPUT, (i,), (1,), torch.float32) for i in range(count)]
    result = graph.add(op, operands, (1,), torch.float32)
    return xnnpack.serialize([result], operands, [result], {})
