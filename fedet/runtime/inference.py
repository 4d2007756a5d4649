"""Evaluation and prediction, a batch at a time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedet.data.batch import InputSpec
from fedet.data.source import Source, leaves, map_leaves
from fedet.errors import ConfigError, DataError, NonFiniteError, ProgramError
from fedet.metrics import Logits
from fedet.program.manifest import EVALUATE, PREDICT, Manifest
from fedet.runtime.blocks import blocks
from fedet.runtime.metrics import Metric, Output, apply_metric, check_metrics, output_of
from fedet.runtime.results import EvalResult
from fedet.runtime.session import Session, draw


def evaluate(
    session: Session,
    manifest: Manifest,
    source: Source,
    metrics: Mapping[str, Metric] | None,
    weights: Mapping[str, np.ndarray] | None = None,
) -> EvalResult:
    """Score ``source``. ``weights`` stand in for the live tensors of their names."""
    metrics = check_metrics(metrics, has_accuracy=manifest.accuracy)
    left = len(source) % manifest.batch_size if _must_fill(manifest) else 0
    wanted = {name: _wanted(manifest, metric) for name, metric in metrics.items()}
    losses, correct, counted = _Losses(session), 0, 0
    kept: dict[int, list[np.ndarray]] = {i: [] for chosen in wanted.values() for i, _ in chosen}
    targets: list[Any] = []
    rng, call = np.random.default_rng(0), object()
    for batches, y in _in_order(source, manifest, len(source) - left, manifest.inputs):
        for arrays, rows in batches:
            if manifest.is_stock:
                loss, *outputs = session.forward_backward(arrays, [])
            else:
                noise = draw(manifest.eval_noise, manifest.position(arrays, rows), rng)
                loss, *outputs = session.infer(EVALUATE, arrays, noise, weights, call)
            sums = outputs.pop() if manifest.pooled else None
            hits, count = outputs.pop().tolist() if manifest.accuracy else (0, 0)
            correct, counted = correct + hits, counted + count
            share = outputs.pop().item() if manifest.counts_tokens else rows
            # Where every target is ignored, the mean loss is 0 / 0.
            is_void = manifest.accuracy and not count and math.isnan(loss.item())
            losses.add(loss.item(), 0 if is_void else share, sums)
            if kept and manifest.loss_only:
                features = arrays[: len(manifest.features)]
                outputs = session.infer(PREDICT, features, noise, weights, call)
            for index, parts in kept.items():
                parts.append(outputs[index].copy())
        if metrics:
            targets.append(y)
    if left:
        losses.add(_summed_loss_of_last(session, source, left) / left, left, None)
    mean, weight = losses.pooled(len(source))
    scores = {"accuracy": correct / counted} if counted else {}
    named = [leaves(y, "y") for y in targets]
    pads = {spec.name: spec.pad for spec in manifest.inputs}

    def all_of(key: str, _: Any) -> np.ndarray:
        return _join([part[key] for part in named], 0, pads.get(key))

    fill = 0 if manifest.lengths else None
    for name, metric in metrics.items():  # Each gets arrays of its own, which it may write to.
        y = map_leaves(all_of, targets[0], "y")
        joined = tuple(_join(kept[index], axis, fill) for index, axis in wanted[name])
        if manifest.logits and len(manifest.outputs) == 1:
            joined = (joined[0].view(Logits),)
        several = isinstance(output_of(metric), tuple)
        scores[name] = apply_metric(name, metric, joined if several else joined[0], y)
    tokens = losses.shares if manifest.counts_tokens else None
    return EvalResult(mean, len(source), scores, tokens, weight)


class _Losses:
    """The losses of batches, on the way to the loss of all their rows."""

    def __init__(self, session: Session) -> None:
        self._session, self._total, self.shares = session, 0.0, 0
        self._sums: np.ndarray | None = None

    def add(self, loss: float, share: int, sums: np.ndarray | None) -> None:
        if share:
            self._total, self.shares = self._total + loss * share, self.shares + share
        if sums is not None:
            self._sums = sums.astype(float) if self._sums is None else self._sums + sums

    def pooled(self, rows: int) -> tuple[float, float]:
        """The loss, and what it is a mean over."""
        loss, weight = self._total / (self.shares or math.nan), float(self.shares)
        if self._sums is not None:
            loss, weight = self._session.pooled_loss(self._sums, rows)
        if math.isfinite(loss):
            return loss, weight
        if not (weight and self.shares):
            raise DataError(
                "Every target is the loss's ignore_index, so there is nothing to score."
            )
        raise NonFiniteError(f"The evaluation loss is {loss}. Check the weights and the data.")


def predict(
    session: Session,
    manifest: Manifest,
    source: Source,
    output: Output | None,
    weights: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """An output for all of ``source``. ``weights`` stand in for the live tensors of their names."""
    index, axis = _choose(manifest, output)
    rng, call = np.random.default_rng(0), object()
    parts = []
    for batches, _ in _in_order(source, manifest, len(source), manifest.features):
        for arrays, rows in batches:
            noise = draw(manifest.eval_noise, manifest.position(arrays, rows), rng)
            parts.append(session.infer(PREDICT, arrays, noise, weights, call)[index].copy())
    return _join(parts, axis, 0 if manifest.lengths else None)


def _in_order(
    source: Source, manifest: Manifest, count: int, specs: Sequence[InputSpec]
) -> Iterator[Any]:
    """The `blocks` of the first rows. Too short a last batch takes rows from the one before."""
    size, least, rows = manifest.batch_size, manifest.min_eval_rows, np.arange(count)
    if not 0 < count % size < least:
        return blocks(source, rows, size, specs)
    if count < size or 0 < (count - least) % size < least:
        raise DataError(f"The {count} examples do not divide into batches: {_taken(manifest)}.")
    parts = rows[:-least], rows[-least:]
    return itertools.chain(*(blocks(source, part, size, specs) for part in parts))


def _must_fill(manifest: Manifest) -> bool:
    return manifest.is_stock and manifest.min_eval_rows == manifest.batch_size


def _summed_loss_of_last(session: Session, source: Source, count: int) -> float:
    """A program of one batch size gets the last rows with a filler, whose own loss is taken off.

    That holds only if rows do not affect each other, so two fillers must agree.
    """
    manifest, last = session.manifest, np.arange(len(source) - count, len(source))
    size = manifest.batch_size

    def loss(rows: np.ndarray) -> float:
        ((((arrays, _),), _),) = blocks(source, rows, size, manifest.inputs)
        return float(session.forward_backward(arrays, [])[0].item())

    sums, scale = [], 0.0
    for filler in (np.full(size, 0), np.full(size, last[-1])):
        filled, alone = loss(np.concatenate([last, filler[count:]])), loss(filler)
        sums.append(size * filled - (size - count) * alone)
        scale = max(scale, size * abs(filled), size * abs(alone))
    if not abs(sums[0] - sums[1]) <= 1e-5 * scale:
        raise DataError(
            f"The last {count} examples cannot be scored, since {_taken(manifest)} and its rows "
            f"affect each other. Give it a multiple of {size}, or export with fedet.export."
        )
    return sums[0]


def _taken(manifest: Manifest) -> str:
    return f"this program takes {rows_span(manifest.min_eval_rows, manifest.batch_size)}"


def rows_span(low: int, high: int) -> str:
    return f"exactly {high} rows" if low == high else f"{low} to {high} rows"


def _wanted(manifest: Manifest, metric: Metric) -> list[tuple[int, int]]:
    asked = output_of(metric)
    return [_choose(manifest, name) for name in (asked if isinstance(asked, tuple) else [asked])]


def _choose(manifest: Manifest, output: Output | None) -> tuple[int, int]:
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


def _join(parts: list[np.ndarray], axis: int, fill: float | None) -> np.ndarray:
    """With a ``fill``, the batches' other axes are first padded to the longest."""
    try:
        if fill is not None:
            missing = (shapes := np.array([part.shape for part in parts])).max(0) - shapes
            missing[:, axis] = 0
            parts = [
                np.pad(part, [(0, count) for count in counts], constant_values=fill)
                for part, counts in zip(parts, missing, strict=True)
            ]
        return np.concatenate(parts, axis)
    except ValueError as error:
        raise DataError(
            f"The outputs of the batches cannot be joined along axis {axis} ({error}). "
            "Pass one batch at a time."
        ) from error
