"""The gradients of one parameter for all examples, in whichever form is cheapest to clip.

Clipping needs only each example's norm, and then a weighted sum over the examples. Where a gradient
is a sum of few outer products, both follow from the factors, and it is never formed (Li et al.,
"Large Language Models Can Be Strong Differentially Private Learners", 2022).
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedet.compiler.ir.graph import ITEM, VIEW, Node, aten, substitute
from fedet.compiler.ir.sizes import numel
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.elementwise import clamp
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import by_rule
from fedet.compiler.ops.shapes import cast, concat, merged
from fedet.compiler.per_example.convolution import windows_of
from fedet.compiler.per_example.rules import gathered, looked_up, product
from fedet.compiler.per_example.vmap import Examples, for_each, is_swapped, shared

_SWEEPS = 60
"""The multiplications in a matrix product that take as long as storing, squaring and summing one
element of an example's gradient."""
_ROUNDING = 2.0**-24
"""The most that one addition in float32 can lose, as a share of its result."""
_CANCELLING = 16
"""Products whose sizes add up to more than this many times their sum can lose it to rounding."""


@dataclass(frozen=True)
class Formed:
    """Each example's gradient, along the first axis."""

    value: Value

    def squared_norms(self) -> Value:
        return _summed(self.value * self.value)

    def weighted_sum(self, weights: Value) -> Value:
        if self.value.shape[0] == 1:
            return shared(self.value) * total(weights, [0]).reshape()
        return shared(total(_scaled(self.value, weights), [0]))


@dataclass(frozen=True)
class Joined:
    """Parts whose elements ``arrange`` puts in their places, which leaves the norm as it is."""

    parts: Sequence["Gradients"]
    arrange: Callable[..., Value]

    def squared_norms(self) -> Value:
        first, *rest = (part.squared_norms() for part in self.parts)
        return sum(rest, first)

    def weighted_sum(self, weights: Value) -> Value:
        return self.arrange(*(part.weighted_sum(weights) for part in self.parts))


class Term(NamedTuple):
    """``left.T @ right`` for each example. Each is (rows, terms, width), or else is the
    (rows, terms) positions of the ones in such a tensor that is otherwise zero."""

    left: Value
    right: Value


@dataclass(frozen=True)
class Factored:
    """A matrix of ``shape``, as the sum of ``terms``."""

    terms: Sequence[Term]
    shape: tuple[int, int]

    def squared_norms(self) -> Value:
        """Where the terms cancel, what rounding may have lost is added, so none is too small."""
        parts, sizes = [], []
        for a, b in itertools.combinations_with_replacement(self.terms, 2):
            pairs = _inner_products(a.left, b.left) * _inner_products(a.right, b.right)
            parts.append(_summed(pairs) * (1 if a is b else 2))
            sizes.append(_summed(pointwise(aten.abs.default, pairs)) * (1 if a is b else 2))
        squares, count = sum(parts[1:], parts[0]), sum(term.left.shape[1] for term in self.terms)
        if count == 1:
            return squares
        cancelled = clamp(sum(sizes[1:], sizes[0]) - squares * _CANCELLING, 0, None)
        return squares + cancelled * ((sum(self.shape) + count) * _ROUNDING)

    def weighted_sum(self, weights: Value) -> Value:
        parts = [_weighted_sum(*term, weights, self.shape) for term in self.terms]
        return sum(parts[1:], parts[0])


Gradients = Formed | Joined | Factored


def _summed(x: Value) -> Value:
    return total(x, range(1, x.ndim)).reshape(x.shape[0])


def _scaled(x: Value, weights: Value) -> Value:
    return x * weights.reshape(weights.shape[0], *(1,) * (x.ndim - 1))


def _inner_products(a: Value, b: Value) -> Value:
    """(rows, terms of ``a``, terms of ``b``)."""
    if a.ndim == b.ndim == 2:
        a, b = (cast(x, torch.float32).reshape(*x.shape, 1) for x in (a, b))
        return clamp(1 - pointwise(aten.abs.default, a - b.transpose()), 0, None)
    if a.ndim == 2:
        return _inner_products(b, a).transpose()
    if b.ndim == 2:
        return gathered(a, 2, b.reshape(b.shape[0], 1, b.shape[1]).expand(*a.shape[:2], b.shape[1]))
    if a.shape[1] == b.shape[1] == 1:
        return total(a * b, [2])
    return product(Value.of(a.dense()), Value.of(b.dense()).transpose())


def _weighted_sum(left: Value, right: Value, weights: Value, shape: tuple[int, int]) -> Value:
    if right.ndim == 2:
        return _weighted_sum(right, left, weights, shape[::-1]).transpose()
    if left.ndim == 2:
        op = aten.embedding_dense_backward.default
        return by_rule(op, shape, _scaled(right, weights), left, shape[0], -1, False)
    if shape[0] <= shape[1]:
        left, swap = _scaled(left, weights), is_swapped(right, 0)
    else:
        right, swap = _scaled(right, weights), is_swapped(left, 0)
    left, right = (merged(x, 0, swap=swap) for x in (left, right))
    return by_rule(aten.mm.default, shape, left.transpose(), right)


def gradients_of(node: Node, examples: Examples) -> Gradients:
    """What ``node``, which is one example's gradient, is for all of them."""
    if node.op is VIEW or (node.op is aten.sum.dim_IntList and _only_reshapes(node)):
        return Joined([gradients_of(node.args[0], examples)], lambda x: x.reshape(*node.shape))
    if node.op is aten.permute_copy.default:
        return Joined([gradients_of(node.args[0], examples)], lambda x: x.permute(*node.args[1]))
    if node.op is aten.cat.default:
        parts = [gradients_of(part, examples) for part in node.args[0]]
        return Joined(parts, lambda *sums: concat(sums, node.args[1]))
    if node.op is ITEM and (node.args[0].op, node.args[1]) == (
        aten.convolution_backward.default,
        1,
    ):
        return _of_convolution(node, examples)
    if (terms := _terms(node, examples)) and _is_cheaper(terms, *node.shape[-2:]):
        factored = Factored(terms, (node.shape[-2], node.shape[-1]))
        return Joined([factored], lambda x: x.reshape(*node.shape))
    return Formed(examples[node])


def _only_reshapes(node: Node) -> bool:
    return numel(node.shape) == numel(node.args[0].shape)


def _terms(root: Node, examples: Examples) -> list[Term] | None:
    """``root`` as a sum of products, if it is one. A weight has one for each of its uses."""
    found: dict[tuple[int, int], list[Term]] = {}
    pending = [(root, False)]
    while pending:
        node, is_turned = pending.pop()
        if len(node.shape) < 2 or numel(node.shape) != numel(node.shape[-2:]):
            return None
        if node.op in (VIEW, aten.add.Tensor, aten.sum.dim_IntList) and not node.kwargs:
            if any(x.shape[-2:] != node.shape[-2:] for x in node.operands):
                return None
            pending += [(x, is_turned) for x in node.operands]
            continue
        if node.op is aten.permute_copy.default:
            last = len(node.shape) - 1
            if node.args[1][-2:] != [last, last - 1]:
                return None
            pending.append((node.args[0], not is_turned))
            continue
        if node.op in (aten.mm.default, aten.bmm.default):
            a, b = (examples[x].reshape(examples[x].shape[0], *x.shape[-2:]) for x in node.args)
            pair = a.transpose(), b
        elif node.op is aten.embedding_dense_backward.default:
            pair = looked_up(examples[node.args[0]], examples[node.args[1]], node.args[3])
        else:
            return None
        term = Term(*(for_each(x, examples.rows) for x in pair[:: -1 if is_turned else 1]))
        found.setdefault((term.left.ndim, term.right.ndim), []).append(term)
    sides = (zip(*alike, strict=True) for alike in found.values())
    return [Term(concat(lefts, 1), concat(rights, 1)) for lefts, rights in sides]


def _is_cheaper(terms: Sequence[Term], height: int, width: int) -> bool:
    """Whether the inner products of the factors cost less than each example's gradient does."""
    count = sum(term.left.shape[1] for term in terms)
    factored = sum(x.shape[1] * (x.shape[2] if x.ndim == 3 else 0) for term in terms for x in term)
    lookups = sum(x.shape[1] for term in terms for x in term if x.ndim == 2)
    return count * (factored + count * _SWEEPS) < height * width * (_SWEEPS + lookups)


def _of_convolution(node: Node, examples: Examples) -> Gradients:
    windows = windows_of(*substitute(node.args[0].args, examples.__getitem__))
    shape = node.shape[0], numel(node.shape[1:])
    if windows.groups == 1 and windows.image.shape[2] == examples.rows:
        term = Term(*(x.reshape(x.shape[0], *x.shape[2:]) for x in windows.factors()))
        if _is_cheaper([term], *shape):
            return Joined([Factored([term], shape)], lambda x: x.reshape(*node.shape))
    tiles = [Formed(tile) for tile in windows.tiles()]
    return Joined(tiles, lambda *sums: concat(sums, 3).reshape(*node.shape))
