"""The user's own scores of a model's outputs."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedet.errors import ConfigError, FedetWarning

Metric = Callable[[Any, Any], float]
Output = str | int

_OWN_FIGURES = re.compile("(eval|train)?loss|numexamples|steps|skipped|stoppedearly|normbit")
"""What fedet reports beside the user's metrics, in lower case and with no separators."""


@dataclass(frozen=True)
class OnOutput:
    output: Output | tuple[Output, ...] | None
    function: Metric

    def __call__(self, outputs: Any, y: Any) -> float:
        return self.function(outputs, y)


def metric_on(output: Output | Sequence[Output], function: Metric) -> Metric:
    """Make a metric that gets a chosen output of the model, in place of the first.

    Args:
        output: A key or a position, as `Trainer.predict` takes it. With a list of them,
            ``function`` gets a tuple of those outputs.
        function: Takes the output and the targets, and returns a number.

    >>> error = metric_on("depth", lambda depth, y: abs(depth - y["depth"]).mean())
    """
    several = isinstance(output, list | tuple)
    names: tuple[Any, ...] = tuple(output) if isinstance(output, list | tuple) else (output,)
    if not (names and all(isinstance(name, Output) for name in names) and callable(function)):
        raise ConfigError(
            "metric_on takes an output's key or position, or a list of them, and then a function, "
            f"not {output!r:.80} and {function!r:.80}."
        )
    return OnOutput(names if several else names[0], function)


def output_of(metric: Metric) -> Output | tuple[Output, ...] | None:
    """What ``metric`` asks for. None stands for the first output that has a batch axis."""
    return metric.output if isinstance(metric, OnOutput) else None


def function_of(metric: Metric) -> Metric:
    """``metric`` without its choice of output."""
    return metric.function if isinstance(metric, OnOutput) else metric


def check_metrics(metrics: Any, *, has_accuracy: bool = False) -> dict[str, Metric]:
    """``metrics`` by the names that they are reported under.

    One that is named like a figure of fedet's own gets the prefix ``user_``, with a warning.
    ``accuracy`` is such a figure only for a program that ``has_accuracy``.
    """
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise ConfigError(f"metrics must map names to functions of (outputs, y), not {metrics!r}.")
    checked = {}
    for given, metric in metrics.items():
        name, letters = given, re.sub(r"[\W_]", "", str(given).lower())
        if _OWN_FIGURES.fullmatch(letters) or (has_accuracy and given == "accuracy"):
            while name in metrics:
                name = f"user_{name}"
            message = f"fedet reports {given!r} itself, so your metric is reported as {name!r}."
            warnings.warn(message, FedetWarning, stacklevel=3)
        checked[name] = metric
    return checked


def tolerant(
    metrics: Mapping[str, Metric] | None, problems: MutableMapping[str, str]
) -> dict[str, Metric]:
    """``metrics``, each giving NaN where it raises or is not finite.

    The reason is then noted in ``problems``, under the metric's name in ``metrics``.
    """
    return {
        name: OnOutput(output_of(metric), partial(_or_nan, name, metric, problems))
        for name, metric in (metrics or {}).items()
    }


def _or_nan(
    name: str, metric: Metric, problems: MutableMapping[str, str], outputs: Any, y: Any
) -> float:
    try:
        value = float(metric(outputs, y))
    except Exception as error:
        problems[name] = f"it failed with {error!r:.200}"
        return math.nan
    if not math.isfinite(value):
        problems[name] = f"it gave {value}"
        return math.nan
    return value


def apply_metric(name: str, metric: Metric, outputs: Any, y: Any) -> float:
    try:
        return float(metric(outputs, y))
    except Exception as error:
        raise ConfigError(
            f"Metric {name!r} failed with {error!r}. It gets NumPy arrays, and returns one number."
        ) from error
