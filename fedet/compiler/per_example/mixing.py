"""Whether a model and its loss treat each example by itself.

DP-SGD always runs an example as a batch of one, so privacy does not rest on these tests. They keep
a model that relies on its batch from being trained, without a word, as a different one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedet.compiler.dry_run import DryRun
from fedet.compiler.eager import ConstantNoise, with_distinct_rows, with_rows, with_state
from fedet.compiler.ir.graph import INPUT, Node, aten, evaluate, needed
from fedet.compiler.passes.pooled_loss import PooledLoss
from fedet.compiler.problems import Problems, abridged
from fedet.compiler.task import Task, output_tensors

_ROWS = 8
_WHY = "per_example=True needs each example's gradient to be its own"
_FOR_BATCH_NORM = (
    "Use GroupNorm or LayerNorm in its place, as opacus.validators.ModuleValidator.fix does, or "
    "call .eval() on the layer to keep its statistics fixed."
)
_FOR_LOSSES = (
    f"The loss mixes the rows of a batch, but {_WHY}. Use a mean or a sum of one term for each "
    "row. For a loss over pairs, put both halves of a pair into one row."
)
_FOR_WEIGHTS = (
    f"The loss divides by a sum of class weights or row weights, but {_WHY}, where its weight "
    "would cancel. Divide by the rows instead: cross_entropy(output, y, weight=weights, "
    "reduction='none').mean(), or (losses * weights).mean(). Weights whose mean over the data is 1 "
    "keep the loss's scale."
)


def require_separate_rows(task: Task, facts: DryRun) -> None:
    """Raise `Problems`, with the way out, if an example's step depends on the rest of its batch."""
    layers = {
        name: f"{name or 'The model'} ({type(module).__name__})"
        for name, module in task.model.named_modules()
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        and (module.training or module.running_mean is None)
    }
    if layers:
        found = [f"{layer} mixes the rows of a batch, but {_WHY}." for layer in layers.values()]
        raise Problems([*abridged(found), _FOR_BATCH_NORM])
    if facts.buffers:
        found = [f"{name} changes in a step, and no noise protects it." for name in facts.buffers]
        way = "For per_example=True, call .eval() on its layer, or set track_running_stats=False."
        raise Problems([*abridged(found), way])
    if facts.batching.min_rows > 1 or facts.batching.ordered:
        raise Problems(
            [
                f"The model or the loss fails on a single row, or refers to rows by position, but "
                f"{_WHY}. Let both take a batch of one: squeeze() drops its axis, squeeze(-1) does "
                "not."
            ]
        )
    if (count := min(task.batch_size, _ROWS)) > 1:
        task = with_distinct_rows(with_rows(task, range(count)))
        if output := _mixed_output(task, count):
            raise Problems(
                [
                    f"The model mixes the rows of a batch: its output {output} for one changes "
                    f"with the others, but {_WHY}. Look for a mean, a normalisation or attention "
                    "over axis 0, as with batch_first=False, and keep it within a row."
                ]
            )
        if _couples_outputs(task, count) or _counts_pairs(task) or _needs_company(task, count):
            raise Problems([_FOR_LOSSES])


def require_lasting_weights(task: Task, pooled: PooledLoss) -> None:
    """Raise `Problems` if the loss divides by anything over the batch but a count of targets."""

    def is_settled(node: Node) -> bool:  # A comparison of floats ends in a ceil.
        return node.known or node.dtype == torch.bool or node.op is aten.ceil.default

    for denominator in pooled.denominators:
        for node in needed([denominator.graph.totals[denominator].terms], stop=is_settled):
            if node.dtype == torch.bool or not (node.known or node.op is INPUT):
                continue
            values = evaluate(node) if node.known else task.example.get(node.args[0])
            may_be_mask = values is not None and (node.known or values.numel() > task.batch_size)
            if not (may_be_mask and ((values == 0) | (values == 1)).all()):  # type: ignore[union-attr]
                raise Problems([_FOR_WEIGHTS])


@contextlib.contextmanager
def _running(task: Task, rows: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """The model's output for some rows, and their targets."""
    with with_state(task, {}, training=True), ConstantNoise():
        x, y = task.pair(with_rows(task, rows).batch(len(rows)))
        yield task.forward(x), y


def _differ(a: Tensor, b: Tensor) -> bool:
    a, b = (x.detach().double().nan_to_num(0, 0, 0) for x in (a, b))
    return bool(a.numel() and (a - b).abs().max() > 1e-3 * b.abs().max() + 1e-6)


def _row_axes(task: Task, count: int) -> Iterator[tuple[str, int, Tensor, Tensor]]:
    """Each float output that has an axis of rows: that axis, the batch's, and the first row's."""
    with _running(task, range(count)) as (output, _):
        together = output_tensors(output)
    with _running(task, [0]) as (output, _):
        alone = output_tensors(output)
    for name in (n for n in together if n in alone and together[n].is_floating_point()):
        for axis, size in enumerate(together[name].shape):
            first = together[name].narrow(axis, 0, min(size, 1))
            if size == count and alone[name].shape in (first.shape, first.squeeze().shape):
                yield name, axis, together[name], alone[name].reshape(first.shape)
                break


def _mixed_output(task: Task, count: int) -> str | None:
    found = _row_axes(task, count)
    return next((n for n, axis, all_, one in found if _differ(all_.narrow(axis, 0, 1), one)), None)


def _couples_outputs(task: Task, count: int) -> bool:
    """Whether the gradient of one row's output changes with the other rows' outputs.

    The targets stay as they are, since a mean over tokens or with class weights depends on them.
    """
    axes, shares, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, axis, tensor, _ in _row_axes(task, count):
        axes[name] = axis
        shares[name] = 0.5 + torch.rand(tensor.shape, generator=generator) / 2
        shares[name].narrow(axes[name], 0, 1).fill_(1)

    def gradients(*, moved: bool) -> list[Tensor]:
        with _running(task, range(count)) as (output, y):
            tensors = {n: t for n, t in output_tensors(output).items() if n in axes}
            tensors = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
            for name, tensor in tensors.items() if moved else ():
                tensor.data = (tensor.data * shares[name]).to(tensor.dtype)
            if not tensors:
                return []
            loss = task.loss(output, y)
            found = torch.autograd.grad(loss, [*tensors.values()], materialize_grads=True)
            return [g.narrow(axes[n], 0, 1) for n, g in zip(tensors, found, strict=True)]

    pairs = zip(gradients(moved=True), gradients(moved=False), strict=True)
    return any(_differ(a / scale, b / scale) for a, b in pairs if (scale := b.abs().max()))


def _counts_pairs(task: Task) -> bool:
    """Each further copy of a row adds nothing to a mean, and the same again to a sum."""
    losses = []
    for copies in (1, 2, 3):
        with _running(task, [0] * copies) as (output, y):
            losses.append(task.loss(output, y).reshape(()))
    return _differ(losses[0] + losses[2], 2 * losses[1])


def _needs_company(task: Task, count: int) -> bool:
    """Whether the batch has a gradient, although none of its rows has one by itself."""

    def has_gradient(rows: Sequence[int]) -> bool:
        with _running(task, rows) as (output, y):
            if not (loss := task.loss(output, y)).requires_grad:
                return False
            found = torch.autograd.grad(loss, [*task.parameters.values()], materialize_grads=True)
            return any(gradient.to_dense().nan_to_num().any() for gradient in found)

    return not any(has_gradient([i]) for i in range(count)) and has_gradient(range(count))
