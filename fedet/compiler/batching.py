"""How a model treats the rows of a batch, found by running it on fewer and on reordered ones."""

from dataclasses import dataclass, replace

import torch

from fedet.compiler.eager import failure, seeded_loss, with_distinct_rows, with_state
from fedet.compiler.problems import Problems
from fedet.compiler.task import Task


@dataclass(frozen=True)
class Batching:
    min_rows: int
    """The smallest batch that PyTorch itself trains on."""
    min_eval_rows: int
    ordered: bool
    """Whether the loss changes with the order of the rows, so that they cannot be shuffled."""


def find_batching(task: Task) -> Batching:
    """The batches that the task takes in training and in eval mode."""
    targets = [spec for spec in task.inputs if spec.name.startswith("y") and spec.shape]
    if targets and not any(spec.batched for spec in targets):
        raise Problems(
            [
                f"x has {task.batch_size} rows, but {targets[0].name} has shape "
                f"{targets[0].shape}. The first axis of both must be the batch. Transpose a "
                "time-major input inside forward, and flatten targets inside the loss."
            ]
        )
    fewest = fewest_rows(task, training=True)
    # A trace of two or more rows serves one row too, where only the loss has no answer for it.
    takes_one = fewest <= 2 and _predicts_one_row(task)
    fewest_in_eval = 1 if takes_one else _first_that_runs(task, training=False)
    return Batching(fewest, fewest_in_eval, _order_matters(task))


def fewest_rows(task: Task, *, training: bool) -> int:
    """The smallest batch that PyTorch itself takes.

    Also corrects ``task.inputs`` where a shared mask is by chance as long as the batch.
    """
    size, given = task.batch_size, task.inputs
    fewest = _first_that_runs(task, training=training)
    if fewest == size and any(spec.shape == (size, size) for spec in given[1:]):
        rest = [replace(s, batched=False) if s.shape == (size, size) else s for s in given[1:]]
        task.inputs = [given[0], *rest]
        if (fewest := _first_that_runs(task, training=training)) == size:
            task.inputs = given
    return fewest


def _first_that_runs(task: Task, *, training: bool) -> int:
    fewer = range(1, task.batch_size)
    runs = (rows for rows in fewer if not failure(task, task.batch(rows), training=training))
    return next(runs, task.batch_size)


def _predicts_one_row(task: Task) -> bool:
    try:
        with with_state(task, {}, training=False):
            task.forward(task.pair(task.batch(1))[0])
    except Exception:
        return False
    return True


def _order_matters(task: Task) -> bool:
    """False also where it cannot be told, because the loss is random or eval mode fails."""
    if task.batch_size == 1:
        return False
    batch = with_distinct_rows(task).batch(task.batch_size)
    moved = [t.roll(1, 0) if s.batched else t for s, t in zip(task.inputs, batch, strict=True)]
    try:
        with with_state(task, {}, training=False):
            loss = seeded_loss(task, [tensor.clone() for tensor in batch])
            if torch.allclose(seeded_loss(task, moved), loss, rtol=1e-5, atol=1e-6):
                return False
            return torch.equal(seeded_loss(task, batch, seed=1), loss)
    except Exception:
        return False
