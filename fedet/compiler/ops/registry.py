"""The two places where a rewrite can step in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fedet.compiler.internals import OpOverload
from fedet.compiler.ir.graph import Graph
from fedet.compiler.ir.sizes import Shape

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Result:
    """What PyTorch says an operator's first result is like."""

    graph: Graph
    op: Any
    shape: Shape
    dtype: torch.dtype


def rule(*ops: Any) -> Callable[[Function], Function]:
    """Register ``function(result, *args)`` for ATen operators, below autograd.

    It maps `Value`s to `Value`s, or returns ``NotImplemented`` to leave the operator to ExecuTorch's
    kernel or PyTorch's decomposition. A bare name such as ``aten.add`` stands for all overloads.
    """

    def register(function: Function) -> Function:
        for op in ops:
            overloads = (
                [op] if isinstance(op, OpOverload) else [getattr(op, n) for n in op.overloads()]
            )
            RULES.update(dict.fromkeys(overloads, function))
        return function

    return register


def replaces(*functions: Any) -> Callable[[Function], Function]:
    """Register ``function(original, *args)`` for torch functions, above autograd.

    It is written in PyTorch, so autograd derives its backward pass.
    """

    def register(function: Function) -> Function:
        REPLACEMENTS.update(dict.fromkeys(functions, function))
        return function

    return register
