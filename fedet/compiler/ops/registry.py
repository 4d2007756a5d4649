"""The three places where a rewrite can step in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fedet.compiler.internals import OpOverload
from fedet.compiler.ir.graph import Graph, flatten
from fedet.compiler.ir.sizes import Shape

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Result:
    """What PyTorch says an operator's first result is like."""

    graph: Graph
    op: Any
    shape: Shape
    dtype: torch.dtype


def _into(registry: dict[Any, Any], keys: Iterable[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        registry.update(dict.fromkeys(keys, function))
        return function

    return register


def rule(*ops: Any) -> Callable[[Function], Function]:
    """Register ``function(result, *args)`` for ATen operators, below autograd.

    It maps `Value`s to `Value`s, or returns ``NotImplemented`` to leave the operator to a kernel
    or a decomposition. A bare name such as ``aten.add`` stands for all its overloads.
    """
    families = [
        [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
        for op in ops
    ]
    return _into(RULES, [overload for family in families for overload in family])


def by_rule(op: Any, shape: Shape, *operands: Any) -> Any:
    """What the rule for ``op`` makes of ``operands``, for a result of ``shape`` in their dtype."""
    first = flatten(operands)[0]
    result = RULES[op](Result(first.graph, op, shape, first.dtype), *operands)
    if result is NotImplemented:
        raise NotImplementedError(f"{op} in this form")
    return result


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Register ``function(*args)``, written in PyTorch, for ATen operators, below autograd.

    It goes before a rule or a kernel. It reaches those by calling the operator itself, or by
    returning ``NotImplemented``.
    """
    return _into(DECOMPOSITIONS, ops)


def replaces(*functions: Any) -> Callable[[Function], Function]:
    """Register ``function(original, *args)`` for torch functions, above autograd.

    It is written in PyTorch, so autograd derives its backward pass.
    """
    return _into(REPLACEMENTS, functions)
