"""Metrics of the pooled rows. Each client sends counts that add up, and the server scores the sum.

The classifiers' metrics take a score for each class and the class as the target, or one logit or
probability for each target of 0 or 1. With two classes they are those of class 1, and with more
classes or targets they are macro averages, as in scikit-learn. A target that is no class, such as
-100, is left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

__all__ = ["Pooled", "auc", "average_precision", "f1", "precision", "recall", "rmse"]

TOLERANCE = 0.002
"""How far the bins may move a score."""
_MOST_RANKED, _NEW_EDGES = 1000, 4096
# 128 bins to each doubling where logits usually lie, and one to each of float32's others.
_ABOVE_ZERO = 2 ** np.r_[-126:-6, -6 : 6 : 1 / 128, 6:128]
_EDGES = np.r_[-_ABOVE_ZERO[::-1], 0, _ABOVE_ZERO].astype(np.float32)


@dataclass(frozen=True)
class Pooled:
    """A metric that follows from sums over the rows. Calling it scores the rows that it is given.

    Args:
        count: Takes the outputs and the targets, and returns those sums as one array, whose shape
            is the same on every client.
        score: Takes the total of such arrays, and returns a number.

    Example:
        >>> mae = Pooled(lambda out, y: [abs(out - y).sum(), y.size], lambda t: t[0] / t[1])
        >>> mae(np.array([1.0, 2.0]), np.array([1.0, 5.0]))
        1.5
    """

    count: Callable[..., Any]
    score: Callable[[np.ndarray], Any]

    def __call__(self, outputs: Any, y: Any) -> float:
        return self.of(self.count(outputs, y))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A built-in one is still itself in a worker process."""
        return (_built_in, (kind,)) if (kind := kind_of(self)) else super().__reduce_ex__(protocol)

    def of(self, total: Any) -> float:
        with np.errstate(all="ignore"):
            return float(self.score(np.asarray(total, float)))


@dataclass(frozen=True)
class Ranked(Pooled):
    """A metric of the order of the scores. Its counts are each class's rows in bins of score.

    Args:
        doubt: For each class and bin, the most that the order within it can move the score.
    """

    doubt: Callable[[np.ndarray], np.ndarray]

    def __call__(self, outputs: Any, y: Any) -> float:
        """The exact score, from a bin for each value."""
        scores, truth = _one_against_rest(outputs, y)
        each = [
            self.of(_binned(own[None], hits[None], np.unique(own)[None]))
            for own, hits in zip(scores, truth, strict=True)
        ]
        return _macro(np.array(each))

    def finer(self, total: np.ndarray, edges: np.ndarray | None) -> np.ndarray | None:
        """Edges that split the bins in doubt, or None if the score is within `TOLERANCE`."""
        edges, total = _each_class(edges, len(total)), total.astype(float)
        with np.errstate(all="ignore"):
            doubts = self.doubt(total)[:, 1:-1]
        # Rows in a bin that holds one number are true ties.
        doubts *= np.nextafter(edges[:, :-1], np.float32(np.inf)) < edges[:, 1:]
        if not _macro(doubts.sum(axis=1)) > TOLERANCE:
            return None
        needs = np.pad(np.sqrt(np.nan_to_num(doubts)).cumsum(axis=1), [(0, 0), (1, 0)])
        shares = (np.arange(_NEW_EDGES) + 0.5) / _NEW_EDGES
        new = [np.interp(shares * n[-1], n, old) for n, old in zip(needs, edges, strict=True)]
        return np.sort(np.hstack([edges, new]).astype(np.float32))


def _macro(values: np.ndarray) -> float:
    """The mean over the classes that have a value."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan


def _columns(outputs: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The outputs as a matrix. The targets are a matrix like it, or else a class for each row."""
    outputs, y = np.asarray(outputs, float).clip(-1e37, 1e37), np.asarray(y, float)
    if np.isnan(outputs).any():
        raise ValueError("an output is NaN")
    if outputs.size == y.size:
        width = outputs.shape[1] if outputs.ndim == y.ndim == 2 else 1
        return outputs.reshape(-1, width), y.reshape(-1, width)
    if y.ndim > 1 and outputs.shape[:1] + outputs.shape[2:] == y.shape:
        outputs = np.moveaxis(outputs, 1, -1)  # As CrossEntropyLoss has the classes.
    if outputs.size != y.size * outputs.shape[-1]:
        raise ValueError(f"outputs of shape {outputs.shape} do not fit targets of shape {y.shape}")
    kept = (y.ravel() >= 0) & (y.ravel() < outputs.shape[-1])
    return outputs.reshape(y.size, -1)[kept], y.ravel()[kept]


def _classified(outputs: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    outputs, y = _columns(outputs, y)
    if y.ndim == 2 and y.shape[1] == 1:
        outputs, y = outputs[y[:, 0] >= 0], y[y[:, 0] >= 0]
    if not (np.isin(y, (0, 1)) if y.ndim == 2 else y == y.round()).all():
        raise ValueError("the targets must be classes, or each 0 or 1")
    return outputs, y


def _one_against_rest(outputs: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each class, scores in the order of its probability, and which rows are of it."""
    scores, y = _classified(outputs, y)
    if (classes := scores.shape[1]) > _MOST_RANKED:
        raise ValueError(f"there are {classes} classes, and the limit is {_MOST_RANKED}")
    if y.ndim == 2:
        return scores.T.astype(np.float32), y.T == 1
    if classes == 2:
        return np.diff(scores).T.astype(np.float32), y[None] == 1
    if not ((scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, rtol=0, atol=1e-5)):
        # The log of the odds, which does not saturate as the softmax does. Even odds are at 0.
        padded = np.pad(scores, [(0, 0), (1, 1)], constant_values=-np.inf)
        left = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
        right = np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, -3::-1]
        scores = scores - np.logaddexp(left, right) + np.log(classes - 1)
    return scores.T.astype(np.float32), y == np.arange(classes)[:, None]


def _each_class(edges: np.ndarray | None, classes: int) -> np.ndarray:
    return np.tile(_EDGES, (classes, 1)) if edges is None else edges


def _histogram(outputs: Any, y: Any, edges: np.ndarray | None = None) -> np.ndarray:
    scores, truth = _one_against_rest(outputs, y)
    return _binned(scores, truth, _each_class(edges, len(scores)))


def _binned(scores: np.ndarray, truth: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each class, the other rows and then its own in each bin, from the lowest score up."""
    bins = edges.shape[1] + 1
    counts = [
        np.bincount(np.searchsorted(ends, own, "right") + bins * hits, minlength=2 * bins)
        for own, hits, ends in zip(scores, truth, edges, strict=True)
    ]
    return np.array(counts, np.uint32).reshape(-1, 2, bins)


def _auc(total: np.ndarray) -> float:
    others, own = np.moveaxis(total / total.sum(axis=2, keepdims=True), 1, 0)
    return _macro((own * (others.cumsum(axis=1) - others / 2)).sum(axis=1))


def _auc_doubt(total: np.ndarray) -> np.ndarray:
    return np.asarray((total / total.sum(axis=2, keepdims=True)).prod(axis=1) / 2)


def _precisions(total: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bin's share of its class, and the class's rows and all rows from that bin up."""
    above = total[..., ::-1].cumsum(axis=2)[..., ::-1]
    return total[:, 1] / above[:, 1, :1], above[:, 1], np.maximum(above.sum(axis=1), 1)


def _average_precision(total: np.ndarray) -> float:
    share, hits, rows = _precisions(total)
    return _macro((share * hits / rows).sum(axis=1))


def _average_precision_doubt(total: np.ndarray) -> np.ndarray:
    (share, hits, rows), others, rest = _precisions(total), total[:, 0], total[:, 1] - 1
    best, worst = hits / np.maximum(rows - others, 1), (hits - rest) / (rows - rest)
    return np.asarray(share * np.maximum(best - hits / rows, hits / rows - worst))


class Logits(np.ndarray):
    """Outputs that are known to be logits, even if they all lie between 0 and 1."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is worked out from them is an ordinary array."""
        return array[()] if return_scalar else array.view(np.ndarray)


def _confusion(outputs: Any, y: Any) -> np.ndarray:
    """Each class's hits, hits as probabilities, predictions likewise, rows, and signs of logits.

    Unless it is `Logits`, only all the rows can tell if a lone output is a probability.
    """
    is_known = isinstance(outputs, Logits)
    outputs, y = _classified(outputs, y)
    if y.ndim == 2:
        said = outputs > 0, outputs > 0.5
        marks = (
            *(each & (y == 1) for each in said),
            *said,
            y == 1,
            is_known | (abs(outputs - 0.5) > 0.5),
        )
        return np.array([mark.sum(axis=0) for mark in marks], np.uint32)
    best, classes = outputs.argmax(axis=1), outputs.shape[1]
    chosen = best[best == y], best[best == y], best, best, y.astype(int), best[:0]
    counts = np.array([np.bincount(each, minlength=classes) for each in chosen], np.uint32)
    return counts[:, 1:] if classes == 2 else counts


def _f_score(of_recall: float, total: np.ndarray) -> float:
    """The harmonic mean of precision and recall, over the classes that occur or are predicted."""
    hits, said = total[[0, 2] if total[5].any() else [1, 3]]
    whole = of_recall * total[4] + (1 - of_recall) * said
    return float(np.nan_to_num(hits / whole).sum() / max(np.count_nonzero(said + total[4]), 1))


def _squares(outputs: Any, y: Any) -> np.ndarray:
    if np.size(outputs) != np.size(y):
        raise ValueError(f"outputs of shape {np.shape(outputs)} do not fit targets {np.shape(y)}")
    errors = np.subtract(*_columns(outputs, y))
    return np.r_[len(errors), np.square(errors).sum(axis=0)]


def _rmse(total: np.ndarray) -> float:
    return float(np.sqrt(total[1:] / total[0]).mean())


auc = Ranked(_histogram, _auc, _auc_doubt)
"""The area under the ROC curve, of each class against the rest."""
average_precision = Ranked(_histogram, _average_precision, _average_precision_doubt)
"""The mean precision at each row of a class, from the highest score down."""
precision = Pooled(_confusion, partial(_f_score, 0.0))
"""The share of a class's predictions that are right."""
recall = Pooled(_confusion, partial(_f_score, 1.0))
"""The share of a class's rows that are found."""
f1 = Pooled(_confusion, partial(_f_score, 0.5))
"""The harmonic mean of precision and recall."""
rmse = Pooled(_squares, _rmse)
"""The root of the mean squared error. With several targets, it is the mean of theirs."""

BUILT_IN: dict[str, Pooled] = {name: globals()[name] for name in __all__[1:]}
"""A server names these, and any client can then count for them."""


def _built_in(kind: str) -> Pooled:
    return BUILT_IN[kind]


def kind_of(metric: object) -> str:
    """The name of a built-in metric. Any other has none."""
    return next((name for name, known in BUILT_IN.items() if known is metric), "")
