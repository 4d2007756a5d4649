"""The training loop: batches to gradients, gradients through transforms, and a step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedet import optim
from fedet.aliases import Tensors
from fedet.errors import ConfigError, DataError, NonFiniteError
from fedet.optim.base import InPlace, Weights
from fedet.program import Manifest
from fedet.runtime.batches import Batch, Batches
from fedet.runtime.descent import descent
from fedet.runtime.options import FitOptions
from fedet.runtime.private import PoissonBatches
from fedet.runtime.results import FitResult
from fedet.runtime.session import LookUps, Session
from fedet.runtime.sparse import SparseTables
from fedet.runtime.state import checked_state


def train(
    session: Session, batches: Batches, options: FitOptions, start: Weights, tables: SparseTables
) -> FitResult:
    """Take the steps of `batches` from the live state, whose values `start` holds."""
    manifest, live, weights = session.manifest, session.state, session.weights
    transforms, optimizer = options.chain(start)
    names = [n for n in _trained(manifest, (transforms, optimizer)) if n not in tables.names]
    state = transforms.init(weights)
    descend = descent(session, names, optimizer, options.optimizer_state)
    may_repeat = not all(isinstance(link, InPlace) for link in (*transforms.links, optimizer))

    def gradients_at(used: list[Batch], buffers: Tensors, others: Weights) -> Tensors:
        with session.trying(buffers | checked_state(others, manifest, partial=True)):
            mean = mean_gradients(session, used, names, sum(batch.rows for batch in used))
            return {name: gradient.copy() for name, gradient in mean.gradients.items()}

    private = batches if isinstance(batches, PoissonBatches) else None
    seen = np.full(batches.examples, bool(private))
    total, count = 0.0, 0
    rates: list[float] = []
    repeat: Callable[[Weights], Tensors] = _no_second_look
    for number, (rows, used) in enumerate(batches):
        if number and options.should_stop and options.should_stop():
            break
        rates.append(optimizer.lr_at(number, batches.total))
        if private:  # A transform may put all that it sees into the weights, so it sees no more.
            mean = Mean(math.nan, private.noised_mean(session, rows, names), 1)
        elif tables.names:
            mean, look_ups = _sparse_mean(session, *used, names=names)
            tables.descend(look_ups, rates[-1])
        else:
            if may_repeat:
                repeat = functools.partial(gradients_at, used := list(used), session.buffers())
            mean = mean_gradients(session, used, names, len(rows))
        step = optim.Step(number, batches.total, rates[-1], mean.loss, weights, repeat)
        transforms.update(mean.gradients, state, step)
        if session.state is not live:
            raise ConfigError(
                "The program was loaded again during fit, because the thread count changed or a "
                "call on the trainer failed. Set the thread count beforehand."
            )
        descend(mean.gradients, step)
        seen[rows], total, count = True, total + mean.loss * mean.weight, count + mean.weight
    if not count:
        raise DataError("Every target in these steps is the loss's ignore_index.")
    tables.require_finite()
    return FitResult(
        loss=total / count,
        num_examples=int(np.count_nonzero(seen)),
        steps=len(rates),
        skipped=batches.skipped,
        stopped_early=len(rates) < batches.total,
        summed_lr=math.fsum(rates),
        effective_lr=optimizer.effective_lr(rates),
        spent=dataclasses.replace(private.spending, steps=len(rates)) if private else None,
    )


def _no_second_look(weights: Weights) -> Tensors:
    raise ConfigError(
        "A transform cannot call step.gradients_at under record_dp, since ε covers one noised "
        "gradient a step. Use a transform that needs no more."
    )


def forward_backward(session: Session, batch: Batch) -> list[np.ndarray]:
    """The finite loss of a batch, and then the model's outputs."""
    return _finite(session.forward_backward(batch.arrays, batch.noise))


def _finite(outputs: list[np.ndarray]) -> list[np.ndarray]:
    if not math.isfinite(loss := outputs[0].item()):
        raise NonFiniteError(
            f"The loss is {loss}. Lower lr, check the data's scale, or look for a batch "
            "whose targets are all ignored."
        )
    return outputs


class Mean(NamedTuple):
    """The loss and gradients of some batches, and the rows or tokens that they are the mean of."""

    loss: float
    gradients: Tensors
    weight: int


def mean_gradients(
    session: Session, batches: Iterable[Batch], names: Sequence[str], rows: int
) -> Mean:
    """The mean over batches that have `rows` in all.

    The gradients of a single batch stay in the program's memory, until its next call.
    """
    loss, total = 0.0, 0
    sums: Tensors = {}
    for batch in batches:
        if batch.features is None:
            outputs, latest = (
                session.forward_backward(batch.arrays, batch.noise),
                session.gradients(),
            )
        else:
            outputs, latest, _ = session.backward_apart(batch.arrays, batch.noise, batch.features)
        if not (weight := _weight(session, batch, outputs)):
            continue  # Every target is ignored, so the mean loss is 0 / 0.
        outputs = _finite(outputs)
        if batch.rows == rows:
            return Mean(outputs[0].item(), {name: latest[name] for name in names}, weight)
        loss, total = loss + weight * outputs[0].item(), total + weight
        for name in names:
            latest[name] *= weight / rows
            if name in sums:
                sums[name] += latest[name]
            else:
                sums[name] = latest[name].copy()
    if not total:
        return Mean(0.0, {name: np.zeros_like(session.state[name]) for name in names}, 0)
    for gradient in sums.values() if total != rows else ():
        gradient *= rows / total
    return Mean(loss / total, sums, total)


def _sparse_mean(session: Session, batch: Batch, *, names: Sequence[str]) -> tuple[Mean, LookUps]:
    """`mean_gradients` of one batch, with look-ups in place of the tables' gradients."""
    outputs, gradients, look_ups = session.backward_apart(batch.arrays, batch.noise)
    if not (weight := _weight(session, batch, outputs)):
        return Mean(0.0, {name: np.zeros_like(gradients[name]) for name in names}, 0), []
    loss = _finite(outputs)[0].item()
    return Mean(loss, {name: gradients[name] for name in names}, weight), look_ups


def _weight(session: Session, batch: Batch, outputs: list[np.ndarray]) -> int:
    return outputs[-1].item() if session.manifest.counts_tokens else batch.rows


def _trained(manifest: Manifest, transforms: Iterable[optim.Transform]) -> list[str]:
    """The parameters that move."""
    names = [spec.name for spec in manifest.parameters]
    frozen = {name for transform in transforms for name in transform.frozen(names)}
    trained = [name for name in names if name not in frozen and name not in manifest.unused]
    if frozen and not trained:
        raise ConfigError("The transform freezes every parameter, so there is nothing to train.")
    return trained
