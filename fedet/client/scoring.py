"""A client's scores, with the counts of each metric that the server pools."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fedet.errors import ConfigError
from fedet.metrics import BUILT_IN, Pooled, kind_of
from fedet.runtime import EvalResult
from fedet.runtime.metrics import Metric, OnOutput, function_of, output_of, tolerant
from fedet.wire.sums import Counting, Packed, Sum


def scored(
    evaluate: Callable[..., EvalResult],
    own: Mapping[str, Metric],
    asked: Mapping[str, Counting],
    undefined: dict[str, str],
) -> EvalResult:
    """Call `evaluate` with the client's `own` metrics and those that the server has `asked` for.

    Args:
        undefined: Gets the reason for each metric that has neither a value nor counts.
    """
    metrics, sums = dict(own), dict[str, Sum]()

    def count(name: str, how: Counting, metric: Pooled, outputs: Any, y: Any) -> float:
        edges = asked.get(name, how).edges
        values = metric.count(outputs, y, *([edges.array()] if edges else []))
        sums[name] = Sum(values=Packed.of(values), counted=how)
        return metric(outputs, y) if how.kind else metric.of(values)

    for name, how in asked.items():
        if how.kind in BUILT_IN:
            metrics[name] = OnOutput(how.output, BUILT_IN[how.kind])
        elif how.kind:
            raise ConfigError(f"This fedet has no metric {how.kind!r:.80}.", code="old-device")
    for name, metric in metrics.items():
        if isinstance(pooled := function_of(metric), Pooled):
            how = Counting(kind=kind_of(pooled), output=output_of(metric))
            if how.kind or name in asked:
                metrics[name] = OnOutput(how.output, partial(count, name, how, pooled))
    result = evaluate(metrics=tolerant(metrics, undefined))
    for name in sums:  # It counts all the same, and the reason would tell of the labels.
        undefined.pop(name, None)
    return replace(result, sums=sums)
