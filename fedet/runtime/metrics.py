"""Scores of a model's outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedet.errors import ConfigError
from fedet.program.manifest import Accuracy

Metric = Callable[[np.ndarray, Any], float]


def count_correct(
    rule: Accuracy, output: np.ndarray, y: np.ndarray, ignore: int | None
) -> tuple[int, int]:
    """How many targets of a batch were predicted, and how many count."""
    if rule.targets == "binary":
        predicted, y = output > 0, y > 0.5
    else:
        predicted = output.argmax(rule.axis)
        y = y.argmax(rule.axis) if rule.targets == "probabilities" else y
    hits = predicted.reshape(y.shape) == y
    if ignore is not None:
        hits = hits[y != ignore]
    return int(np.count_nonzero(hits)), hits.size


def check_metrics(metrics: Any) -> dict[str, Metric]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise ConfigError(f"metrics must map names to functions of (outputs, y), not {metrics!r}.")
    return dict(metrics)


def apply_metric(name: str, metric: Metric, outputs: np.ndarray, y: Any) -> float:
    try:
        return float(metric(outputs, y))
    except Exception as error:
        raise ConfigError(
            f"Metric {name!r} failed with {error!r}. It gets NumPy arrays, and returns one number."
        ) from error
