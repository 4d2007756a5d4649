"""The user's own scores of a model's outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedet.errors import ConfigError

Metric = Callable[[np.ndarray, Any], float]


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
