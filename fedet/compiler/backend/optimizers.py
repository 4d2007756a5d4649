"""The optimisers of ``torch.optim`` as methods, which step the tensors that they are given.

Each takes its settings, then the parameters, their gradients and its own state, and changes the
last three in place. So a host passes the outputs of ``forward``, and no weight exists twice.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import torch

from fedet.compiler.backend.arena import aligned
from fedet.compiler.backend.code import Code
from fedet.compiler.backend.container import Container, tensor_value
from fedet.program.manifest import ADAM, SETTINGS, SGD

_CELL = aligned(1)


def emit_optimizers(
    container: Container, shapes: Sequence[tuple[int, ...]], used: Sequence[bool]
) -> None:
    """Add both methods for parameters of ``shapes``. Only those that are ``used`` move."""
    for name, emit, states in ((SGD, _sgd, 1), (ADAM, _adam, 2)):
        code = _InPlace(SETTINGS[name])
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
        code.finish(container, name, inputs, [], 3 * _CELL)


def _sgd(code: "_InPlace", s: SimpleNamespace, tensors: list[tuple[int, ...]]) -> None:
    decays, has_momentum, nesterov = map(code.is_positive, (s.weight_decay, s.momentum, s.nesterov))
    # The first velocity is the whole gradient.
    damped = code.is_positive(code.times(s.dampening, code.minus(s.step, code.literal(1.0))))
    undamped, descent = code.from_one(s.dampening), code.minus(code.literal(0.0), s.lr)
    is_plain, is_heavy = code.is_zero(s.momentum), code.is_zero(s.nesterov)
    for weight, gradient, velocity in tensors:
        with code.only_if(decays):
            code.sum(gradient, gradient, weight, s.weight_decay)
        with code.only_if(is_plain):
            code.sum(weight, weight, gradient, descent)
        with code.only_if(has_momentum):
            with code.only_if(damped):
                code.scale(gradient, undamped)
            code.sum(velocity, gradient, velocity, s.momentum)
            with code.only_if(is_heavy):
                code.sum(weight, weight, velocity, descent)
            with code.only_if(nesterov):
                code.sum(gradient, gradient, velocity, s.momentum)
                code.sum(weight, weight, gradient, descent)


def _adam(code: "_InPlace", s: SimpleNamespace, tensors: list[tuple[int, ...]]) -> None:
    shrinks = code.is_positive(code.times(s.weight_decay, s.decoupled))
    decays = code.is_positive(code.times(s.weight_decay, code.from_one(s.decoupled)))
    shrinking = code.from_one(code.times(s.lr, s.weight_decay))
    rest1, rest2 = code.from_one(s.beta1), code.from_one(s.beta2)
    correction = code.power(code.from_one(code.power(s.beta2, s.step)), code.literal(0.5))
    bias = code.minus(code.power(s.beta1, s.step), code.literal(1.0))
    descent = code.scalar("executorch_prim::truediv.Scalar", code.times(s.lr, correction), bias)
    eps = code.add(tensor_value((), torch.float32, offset=0))
    code.call("aten::scalar_tensor.out", [code.times(s.eps, correction), eps, eps])
    for weight, gradient, mean, square in tensors:
        with code.only_if(shrinks):
            code.scale(weight, shrinking)
        with code.only_if(decays):
            code.sum(gradient, gradient, weight, s.weight_decay)
        code.scale(mean, s.beta1)
        code.sum(mean, mean, gradient, rest1)
        code.call("aten::mul.out", [gradient] * 4)
        code.scale(square, s.beta2)
        code.sum(square, square, gradient, rest2)
        code.call("aten::sqrt.out", [square, gradient, gradient])
        code.sum(gradient, gradient, eps, code.literal(1.0))
        code.call("aten::div.out", [mean, gradient, gradient, gradient])
        code.sum(weight, weight, gradient, descent)


class _InPlace(Code):
    """Arithmetic on the settings, which ExecuTorch takes only as a tensor, and on whole tensors."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.given = self.add(tensor_value((len(names),), torch.float64))
        self._cell = self.add(tensor_value((), torch.float64, offset=_CELL))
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

    def minus(self, a: int, b: int) -> int:
        return self.scalar("executorch_prim::sub.Scalar", a, b)

    def from_one(self, a: int) -> int:
        return self.minus(self.literal(1.0), a)

    def is_positive(self, a: int) -> int:
        return self.scalar("executorch_prim::gt.Scalar", a, self.literal(0.0))

    def is_zero(self, a: int) -> int:
        return self.scalar("executorch_prim::eq.Scalar", a, self.literal(0.0))

    def sum(self, out: int, a: int, b: int, factor: int) -> None:
        """``out = a + factor * b``."""
        self.call("aten::add.out", [a, b, factor, out, out])

    def scale(self, tensor: int, factor: int) -> None:
        self.call("aten::mul.Scalar_out", [tensor, factor, tensor, tensor])

    @contextlib.contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        skip = self.skip_unless(condition)
        yield
        self.land(skip)
