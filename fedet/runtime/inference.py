"""Evaluation and prediction, a batch at a time."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fedet.data.batch import InputSpec, conform
from fedet.data.source import Source, leaves, map_leaves
from fedet.errors import ConfigError, DataError, FedetWarning, NonFiniteError, ProgramError
from fedet.program.manifest import EVALUATE, PREDICT, Manifest
from fedet.runtime.metrics import Metric, apply_metric, count_correct
from fedet.runtime.results import EvalResult
from fedet.runtime.session import Session, draw

_BLOCK_BYTES = 1 << 20
"""Small batches are read, checked and scored together, up to this size, which saves calls."""


def evaluate(
    session: Session, manifest: Manifest, source: Source, metrics: dict[str, Metric]
) -> EvalResult:
    usable = _usable(manifest, len(source))
    index, axis = _choose(manifest, None) if metrics or manifest.accuracy else (0, 0)
    total, correct, counted, kept = 0.0, 0, 0, []
    targets: list[Any] = []
    rng = np.random.default_rng(0)
    for batches, last, y in _blocks(source, usable, manifest.batch_size, manifest.inputs):
        parts = []
        for arrays, rows in batches:
            if manifest.is_stock:
                loss, *outputs = session.forward_backward(arrays, [])
            else:
                noise = draw(manifest.eval_noise, rows, rng)
                loss, *outputs = session.infer(EVALUATE, arrays, noise)
            total += loss.item() * rows
            if metrics or manifest.accuracy:
                parts.append(outputs[index].copy())
        if manifest.accuracy:
            ignore = manifest.inputs[-1].ignore
            hits, count = count_correct(manifest.accuracy, _join(parts, axis), last, ignore)
            correct, counted = correct + hits, counted + count
        if metrics:
            kept += parts
            targets.append(y)
    if not math.isfinite(total):
        raise NonFiniteError(f"The evaluation loss is {total}. Check the weights and the data.")
    scores = {"accuracy": correct / counted} if counted else {}
    if metrics:
        named = [leaves(y, "y") for y in targets]
        y = map_leaves(lambda name, _: np.concatenate([p[name] for p in named]), targets[0], "y")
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
        for batches, _, _ in _blocks(source, len(source), manifest.batch_size, manifest.features)
        for arrays, rows in batches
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


def _blocks(
    source: Source, count: int, size: int, specs: Sequence[InputSpec]
) -> Iterator[tuple[list[tuple[list[np.ndarray], int]], np.ndarray, Any]]:
    """Runs of rows in order: their checked batches, their last input, and their ``y`` as given."""
    nbytes = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
    together = min(_BLOCK_BYTES // max(nbytes, 1), 32) if all(s.batched for s in specs) else 1
    full = count - count % size  # A short batch stays alone: its outputs may have other shapes.
    for start, end in pairwise(sorted({*range(0, full, size * max(together, 1)), full, count})):
        x, y = source.take(np.arange(start, end))
        arrays, rows = conform(leaves(x, "x") | leaves(y, "y"), specs)
        batches = [
            ([a[i : i + size] for a in arrays] if rows > size else arrays, min(size, rows - i))
            for i in range(0, rows, size)
        ]
        yield batches, arrays[-1], y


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
