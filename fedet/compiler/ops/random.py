"""Randomness as inputs of the program, so that it is fresh, seeded and open to checking.

Each random operator is a formula over one draw of standard noise. The check against eager applies
the same formulas to the same noise.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from fedet.compiler.ir.graph import INPUT, Graph, aten
from fedet.compiler.ir.sizes import Shape
from fedet.compiler.ir.value import Value

Draw = Callable[[str, Any], torch.Tensor]
"""Gives noise of a distribution, ``"uniform"`` or ``"normal"``, and a shape."""


def noise_input(graph: Graph, distribution: str, shape: Shape) -> Value:
    count = math.prod(shape)
    node = graph.add(INPUT, (f"noise {len(graph.noise)}",), (count,), torch.float32)
    graph.noise.append((distribution, count))
    return Value.of(node).reshape(*shape)


def _coin(draw: Draw, shape: Any, chance: Any) -> torch.Tensor:
    return (chance - draw("uniform", shape)).clamp(0, 1).ceil()


def _dropout(draw: Draw, x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = _coin(draw, x.shape, 1 - p)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask > 0


def _rrelu(
    draw: Draw, x: torch.Tensor, slopes: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3,
    training: bool = False, **_: Any,
) -> torch.Tensor:  # fmt: skip
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * slopes.copy_(
        torch.where(x > 0, 1, draw("uniform", x.shape) * (upper - lower) + lower)
    )


def _standard(distribution: str) -> Callable[..., torch.Tensor]:
    def sample(draw: Draw, like: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
        noise = draw(distribution, getattr(like, "shape", like))
        return noise.to(dtype or getattr(like, "dtype", torch.float32))

    return sample


def _normal(draw: Draw, mean: Any = 0, std: Any = 1, size: Any = None, **_: Any) -> torch.Tensor:
    shapes = (getattr(operand, "shape", ()) for operand in (mean, std))
    noise = draw("normal", torch.broadcast_shapes(*shapes) if size is None else size)
    return (noise * std + mean).detach()  # As in PyTorch, no gradient passes through.


def _integers(draw: Draw, *args: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    low, high, size = (0, *args)[-3:]
    steps = (draw("uniform", size) * (high - low)).floor().clamp(max=high - low - 1)
    return (steps.long() + low).to(dtype or torch.int64)


def _permutation(draw: Draw, count: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """The rank of each of ``count`` draws, with ties broken by position."""
    keys, places = draw("uniform", (count,)), torch.arange(count)
    earlier = (keys < keys[:, None]) | ((keys == keys[:, None]) & (places < places[:, None]))
    return earlier.sum(1).to(dtype or torch.int64)


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.rrelu_with_noise.default: _rrelu,
    aten.rand.default: _standard("uniform"),
    aten.rand_like.default: _standard("uniform"),
    aten.randn.default: _standard("normal"),
    aten.randn_like.default: _standard("normal"),
    aten.normal.float_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.Tensor_Tensor: _normal,
    aten.randint.default: _integers,
    aten.randint.low: _integers,
    aten.randperm.default: _permutation,
    aten.exponential_.default: lambda draw, x, lambd=1, **_: x.copy_(
        -torch.log1p(-draw("uniform", x.shape).clamp(min=2.0**-25)) / lambd
    ),
    aten.bernoulli.default: lambda draw, x, **_: _coin(draw, x.shape, x).to(x.dtype),
    aten.bernoulli.p: lambda draw, x, p, **_: _coin(draw, x.shape, p).to(x.dtype),
    aten.bernoulli_.float: lambda draw, x, p=0.5, **_: x.copy_(_coin(draw, x.shape, p)),
    aten.bernoulli_.Tensor: lambda draw, x, p, **_: x.copy_(_coin(draw, x.shape, p)),
    aten.uniform_.default: lambda draw, x, low=0, high=1, **_: x.copy_(
        draw("uniform", x.shape) * (high - low) + low
    ),
    aten.normal_.default: lambda draw, x, mean=0, std=1, **_: x.copy_(
        draw("normal", x.shape) * std + mean
    ),
}
