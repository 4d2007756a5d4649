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
from fedet.optim.base import Chain, InPlace, Weights
from fedet.optim.optimizers import SGD
from fedet.program import Manifest
from fedet.runtime import bindings
from fedet.runtime.batches import Batch, Batches
from fedet.runtime.options import FitOptions
from fedet.runtime.private import PoissonBatches
from fedet.runtime.results import FitResult
from fedet.runtime.session import Session
from fedet.runtime.state import checked_state


def train(
    session: Session, manifest: Manifest, batches: Batches, options: FitOptions, start: Weights
) -> FitResult:
    """Take the steps of `batches` from the live state, whose values `start` holds."""
    live, weights = session.state, session.weights
    transforms, optimizer = options.chain(start)
    names = _trained(manifest, optim.chain(transforms, optimizer))
    transforms, descend = _descent(session, names, transforms, optimizer)
    state = transforms.init(weights)
    may_repeat = not all(isinstance(link, InPlace) for link in transforms.links)

    def gradients_at(used: list[Batch], buffers: Tensors, others: Weights) -> Tensors:
        with session.trying(buffers | checked_state(others, manifest, partial=True)):
            mean = mean_gradients(session, used, names, sum(batch.rows for batch in used))
            return {name: gradient.copy() for name, gradient in mean.gradients.items()}

    def plain(rows: np.ndarray) -> tuple[Mean, Callable[[Weights], Tensors]]:
        used, buffers = (list(batches.read(rows)), session.buffers()) if may_repeat else ([], {})
        mean = mean_gradients(session, used or batches.read(rows), names, len(rows))
        return mean, functools.partial(gradients_at, used, buffers)

    def noised(rows: np.ndarray) -> tuple[Mean, Callable[[Weights], Tensors]]:
        """A transform may put all that it sees into the weights, so it sees nothing else."""
        assert private
        return Mean(math.nan, private.noised_mean(session, rows, names), 1), _no_second_look

    private = batches if isinstance(batches, PoissonBatches) else None
    seen = np.full(batches.examples, bool(private))
    total, count = 0.0, 0
    rates: list[float] = []
    for number, rows in enumerate(batches):
        if number and options.should_stop and options.should_stop():
            break
        (loss, gradients, weight), repeat = noised(rows) if private else plain(rows)
        rates.append(optimizer.lr_at(number, batches.total))
        step = optim.Step(number, batches.total, rates[-1], loss, weights, repeat)
        transforms.update(gradients, state, step)
        if session.state is not live:
            raise ConfigError(
                "The program was loaded again during fit, because the thread count changed or a "
                "call on the trainer failed. Set the thread count beforehand."
            )
        descend(gradients)
        seen[rows], total, count = True, total + loss * weight, count + weight
    if not count:
        raise DataError("Every target in these steps is the loss's ignore_index.")
    return FitResult(
        loss=total / count,
        num_examples=int(seen.sum()),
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
        outputs = session.forward_backward(batch.arrays, batch.noise)
        weight = outputs[-1].item() if session.manifest.counts_tokens else batch.rows
        if not weight:
            continue  # Every target is ignored, so the mean loss is 0 / 0.
        outputs, latest = _finite(outputs), session.module.gradients()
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


def _trained(manifest: Manifest, transform: optim.Transform) -> list[str]:
    """The parameters that move."""
    names = [spec.name for spec in manifest.parameters]
    frozen = transform.frozen(names)
    trained = [name for name in names if name not in frozen and name not in manifest.unused]
    if frozen and not trained:
        raise ConfigError("The transform freezes every parameter, so there is nothing to train.")
    return trained


def _descent(
    session: Session, names: Sequence[str], transforms: Chain, optimizer: optim.Optimizer
) -> tuple[Chain, Callable[[Tensors], None]]:
    """What NumPy does to the gradients, and the function that then moves the weights by them.

    ExecuTorch's SGD cannot change its rate, and a new one would lose the velocity. So under a
    schedule NumPy works out the step, and a native SGD with a rate of 1 takes it.
    """
    whole = optim.chain(transforms, optimizer)
    if isinstance(optimizer, SGD) and not bindings.is_lean():
        from fedet.runtime.training_module import native_sgd

        if optimizer.schedule == optim.constant_schedule():
            return transforms, native_sgd(session.module, names, optimizer)
        plain = SGD(lr=1, momentum=0, dampening=0, weight_decay=0, nesterov=False)
        return whole, native_sgd(session.module, names, plain)

    def subtract(updates: Tensors) -> None:
        for name, update in updates.items():
            session.state[name] -= update

    return whole, subtract
