"""Evaluation and prediction, a batch at a time."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedet.data.batch import InputSpec, conform
from fedet.data.source import Source, leaves, map_leaves
from fedet.errors import ConfigError, DataError, FedetWarning, NonFiniteError, ProgramError
from fedet.program.manifest import EVALUATE, PREDICT, Manifest
from fedet.runtime.metrics import Metric, apply_metric, count_correct
from fedet.runtime.results import EvalResult
from fedet.runtime.session import Session, draw


def evaluate(
    session: Session, manifest: Manifest, source: Source, metrics: dict[str, Metric]
) -> EvalResult:
    usable = _usable(manifest, len(source))
    index, axis = _choose(manifest, None) if metrics or manifest.accuracy else (0, 0)
    total, correct, counted, kept = 0.0, 0, 0, []
    targets: list[Any] = []
    rng = np.random.default_rng(0)
    for arrays, rows, y in _batches(source, usable, manifest.batch_size, manifest.inputs):
        if manifest.is_stock:
            loss, *outputs = session.forward_backward(arrays, [])
        else:
            loss, *outputs = session.infer(EVALUATE, arrays, draw(manifest.eval_noise, rows, rng))
        total += loss.item() * rows
        if manifest.accuracy:
            ignore = manifest.inputs[-1].ignore
            hits, count = count_correct(manifest.accuracy, outputs[index], arrays[-1], ignore)
            correct, counted = correct + hits, counted + count
        if metrics:
            kept.append(outputs[index].copy())
            targets.append(y)
    if not math.isfinite(total):
        raise NonFiniteError(f"The evaluation loss is {total}. Check the weights and the data.")
    scores = {"accuracy": correct / counted} if counted else {}
    if metrics:
        parts = [leaves(y, "y") for y in targets]
        y = map_leaves(lambda name, _: np.concatenate([p[name] for p in parts]), targets[0], "y")
        output = _join(kept, axis)
        scores |= {name: apply_metric(name, f, output, y) for name, f in metrics.items()}
    return EvalResult(total / usable, usable, scores)


def predict(
    session: Session, manifest: Manifest, source: Source, output: str | int | None
) -> np.ndarray:
    index, axis = _choose(manifest, output)
    rng = np.random.default_rng(0)
    parts = [
        session.infer(PREDICT, arrays, draw(manifest.eval_noise, rows, rng))[index].copy()
        for arrays, rows, _ in _batches(source, len(source), manifest.batch_size, manifest.features)
    ]
    return _join(parts, axis)


def _usable(manifest: Manifest, count: int) -> int:
    """How many examples can be evaluated. A static stock program only takes whole batches."""
    left = count % manifest.min_rows if manifest.is_stock else 0
    cause = f"this stock program takes exactly {manifest.batch_size} rows"
    if left == count:
        raise DataError(f"The data has {count} examples, but {cause}.")
    if left:
        warnings.warn(f"The short last batch was skipped: {cause}.", FedetWarning, stacklevel=4)
    return count - left


def _batches(
    source: Source, count: int, size: int, specs: Sequence[InputSpec]
) -> Iterator[tuple[list[np.ndarray], int, Any]]:
    for start in range(0, count, size):
        x, y = source.take(np.arange(start, min(start + size, count)))
        yield *conform(leaves(x, "x") | leaves(y, "y"), specs), y


def _choose(manifest: Manifest, output: str | int | None) -> tuple[int, int]:
    """The position and the batch axis of an output."""
    if manifest.is_stock:
        raise ProgramError(
            "A stock program has no eval method, so it gives no predictions and no metrics. "
            "Export the model with fedet.export."
        )
    batched = {s.name: (i, s.axis) for i, s in enumerate(manifest.outputs) if s.axis is not None}
    name = next(iter(batched), "") if output is None else str(output)
    if name not in batched:
        raise ConfigError(f"No output {name!r} has a batch axis. Those that do: {list(batched)}.")
    return batched[name]


def _join(parts: list[np.ndarray], axis: int) -> np.ndarray:
    try:
        return np.concatenate(parts, axis)
    except ValueError as error:
        raise DataError(
            f"The outputs of the batches cannot be joined along axis {axis} ({error}). "
            "Pass one batch at a time."
        ) from error
