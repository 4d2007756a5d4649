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
    # An ignored target that is also a class must not count as a hit.
    hits, counted = predicted.reshape(y.shape) == y, None if ignore is None else y != ignore
    if counted is None:
        return np.count_nonzero(hits), y.size
    return np.count_nonzero(hits & counted), np.count_nonzero(counted)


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
