"""The check of compiled clipping, against a loop over examples in eager PyTorch."""

from functools import partial

import numpy as np

from fedet.compiler.check import differences, nudged, without_zeros
from fedet.compiler.eager import Arrays, run_eager, shaken, with_rows
from fedet.compiler.lengths import at_each_length
from fedet.compiler.task import Task
from fedet.errors import FedetError
from fedet.program import Program
from fedet.runtime.bindings import quiet
from fedet.runtime.session import Session, draw

_EXAMPLES, _ATTEMPTS = 4, 3
_NORMS = "each example's norm"


def first_mismatch(task: Task, program: Program) -> str | None:
    """As in the check of a plain step, a difference counts only if it outlasts small nudges."""
    session, rng = Session(program, program.manifest), np.random.default_rng(0)
    state = without_zeros(session.snapshot(), program.manifest, rng)
    for each in at_each_length(task):
        for _ in range(_ATTEMPTS):
            if not (found := _compare(each, session, nudged(state, 1e-3, rng), rng)):
                break
        else:
            return found[0]
    return None


def _compare(task: Task, session: Session, state: Arrays, rng: np.random.Generator) -> list[str]:
    """Larger batches repeat the first few examples, so that PyTorch need only run those."""
    manifest, names = session.manifest, list(task.parameters)
    position = manifest.position([tensor.numpy() for tensor in task.batch(1)], 1)
    count = min(task.batch_size, _EXAMPLES)
    noise = [draw(manifest.noise, position, rng) for _ in range(count)]

    def loop(weights: Arrays, task: Task = task) -> list[Arrays]:
        tasks = (with_rows(task, [i]) for i in range(count))
        return [run_eager(t, weights, 1, noise[i], training=True) for i, t in enumerate(tasks)]

    def norms_in(steps: list[Arrays]) -> np.ndarray:
        gradients = ([step[f"the gradient of {name}"] for name in names] for step in steps)
        return np.sqrt([sum(np.square(g, dtype=float).sum() for g in each) for each in gradients])

    def clipped(steps: list[Arrays], rows: np.ndarray) -> Arrays:
        norms = norms_in(steps)
        weights = np.bincount(rows, minlength=count) * limit / np.maximum(norms, limit) / len(rows)
        return {_NORMS: norms[rows]} | {
            key: np.asarray(sum(float(weights[i]) * steps[i][key] for i in set(rows)))
            for key in (f"the gradient of {name}" for name in names)
        }

    def again(rows: np.ndarray, amount: float) -> Arrays:
        return clipped(loop(nudged(state, amount, rng), shaken(task, amount, rng)), rows)

    steps = loop(state)
    sound = np.flatnonzero(np.isfinite(norms_in(steps) + [step["the loss"] for step in steps]))
    if not len(sound):
        return ["none of the first examples has a finite loss and gradient of its own"]
    limit = float(norms_in(steps)[sound].mean()) or 1.0
    session.restore(state)
    for size in (manifest.clip_rows or 1, 2, 1):
        rows = sound[rng.permutation(size) % len(sound)]
        batch = [tensor.numpy() for tensor in with_rows(task, rows.tolist()).batch(size)]
        masks = [np.concatenate(parts) for parts in zip(*(noise[i] for i in rows), strict=True)]
        try:
            with quiet():
                squares, sums = session.clipped_sum(batch, masks, names, limit, 1 / size)
        except FedetError as error:
            return [f"ExecuTorch cannot run it ({error.__cause__!s:.200})"]
        expected = clipped(steps, rows)
        actual = dict(zip(expected, [np.sqrt(squares.clip(0)), *sums.values()], strict=True))
        if found := differences(actual, expected, partial(again, rows)):
            return [f"with {size} rows, {found[0]}"]
    return []
