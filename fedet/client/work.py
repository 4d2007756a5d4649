"""One round's use of the trainer, as the round config says and the device's limits allow."""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedet.algorithms.client_round import Examples
from fedet.client.budget import Budget
from fedet.client.clock import SimulatedClock
from fedet.client.scoring import scored
from fedet.data.batch import source_for
from fedet.data.seeding import derive_seed
from fedet.data.source import Source, Wrapper
from fedet.device import Limits
from fedet.device.readiness import StopCondition
from fedet.errors import ConfigError, DeclinedError
from fedet.runtime import EvalResult, FitResult, Trainer
from fedet.runtime.metrics import Metric
from fedet.runtime.options import FitOptions, overridden
from fedet.wire.config import RoundConfig
from fedet.wire.protocol import TRAIN_LOSS
from fedet.wire.sums import Counting

Arrays = Mapping[str, np.ndarray]


@dataclass(kw_only=True)
class Work:
    """What an algorithm's calls come down to. They all share one deadline.

    Attributes:
        trainer: It holds the request's model.
        train_data: Gives the examples to train on, which in an evaluation are not `data`.
        start: The shared trainable weights of that model.
        personal: The names that FedProx's term leaves alone.
        asked: The pooled metrics that the server names.
        spare_bytes: The memory that the device's limit leaves beside the program's.
        budget: Under record-level DP, what runs and pays for each `fit`.
        fits: The results of the calls of `fit` that trained the update.
        stop_reason: Why training was cut short, if it was.
        undefined: Why a metric had no value, by its name.
    """

    trainer: Trainer
    data: Source
    train_data: Callable[[], Source]
    start: Arrays
    personal: Collection[str]
    settings: RoundConfig
    limits: Limits | None
    metrics: Mapping[str, Metric]
    asked: Mapping[str, Counting]
    seed: int
    spare_bytes: int | None = None
    budget: Budget | None = None
    clock: SimulatedClock | None = None
    fits: list[FitResult] = field(default_factory=list)
    stop_reason: str = ""
    undefined: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._calls, self._stop = 0, None
        self._map_seeds = map(functools.partial(derive_seed, self.seed, "map"), itertools.count())
        if self.limits or self.settings.deadline_seconds:
            now = time.monotonic if self.clock is None else self.clock.seconds
            self._stop = StopCondition(self.limits, self.settings.deadline_seconds, now)

    def examples(self, data: Source) -> Examples:
        """The data, as an algorithm gets it."""
        kind = Examples if self.budget is None else _Sealed
        return kind(data, self._map_seeds)

    def summary(self) -> tuple[int, dict[str, float]]:
        """The examples that the update stands for, and its loss."""
        # An algorithm may move the weights by itself, and no noise protects the loss of DP-SGD.
        if not self.fits or any(fit.spent for fit in self.fits):
            return len(self.data), {}
        steps, counts = sum(f.steps for f in self.fits), [f.num_examples for f in self.fits]
        loss = sum(fit.loss * (fit.steps / steps) for fit in self.fits)
        # Several calls may go over the same examples again, or each over a part of them.
        return max(*counts, min(sum(counts), len(self.data))), {TRAIN_LOSS: float(loss)}

    def fit(self, data: Any, options: Mapping[str, Any], *, reported: bool) -> FitResult:
        own, seed = options.get("should_stop"), self._next_seed()
        defaults = {**self.settings.fit_options, "seed": seed, "proximal_exclude": self.personal}
        options = overridden(defaults, options) if options else defaults
        if (stop := self._stop) is not None:
            options["should_stop"] = stop if own is None else lambda: stop() or own()
        allowed = self.limits and self.limits.max_epochs
        if allowed:
            options["max_epochs"] = min(allowed, options.get("max_epochs") or allowed)
        if self.spare_bytes is not None:
            wanted = options.get("cache_bytes", FitOptions.cache_bytes)
            options["cache_bytes"] = min(wanted, self.spare_bytes)
        if self.budget is None:
            result = self.trainer.fit(self._timed(data), **options)
        elif isinstance(data, _Sealed) and "record_dp" not in options:
            result = self.budget.fit(self.trainer, self._timed(self.data), options)
        else:
            raise _not_covered("fit on other data than client.data, or with its own record_dp")
        if stop is not None and stop.reason:
            self.stop_reason = stop.reason
        elif result.stopped_early and allowed and own is None:
            self.stop_reason = f"the device's max-epochs is {allowed}"
        if reported:
            self.fits.append(result)
        return result

    def gradients(self, data: Any, weights: Arrays | None) -> Arrays:
        if self.budget is not None:
            raise _not_covered("call client.gradients")
        source, size = self._whole_or_declined(self._timed(data)), self.settings.batch_size
        return self.trainer.gradients(
            source, weights=weights, batch_size=size, seed=self._next_seed()
        )

    def evaluate(self, data: Any, weights: Arrays | None) -> EvalResult:
        if self.budget is not None:
            raise _not_covered("call client.evaluate")
        source = self._whole_or_declined(data)
        evaluate = functools.partial(self.trainer.evaluate, source, weights=weights)
        return scored(evaluate, self.metrics, self.asked, self.undefined)

    def _next_seed(self) -> int:
        self._calls += 1
        return self.seed if self._calls == 1 else derive_seed(self.seed, self._calls)

    def _timed(self, data: Any) -> Any:
        return data if self.clock is None else self.clock.counting(self._source(data))

    def _whole_or_declined(self, data: Any) -> Any:
        if self.limits is None:
            return data
        return _Interruptible(self._source(data), StopCondition(self.limits, None))

    def _source(self, data: Any) -> Source:
        return source_for(data, self.trainer.manifest.inputs)


def _not_covered(what: str) -> ConfigError:
    return ConfigError(
        f"Under record_dp an algorithm cannot {what}, since ε would not cover the result. It can "
        "use all that client.fit() gives."
    )


class _Sealed(Examples):
    """Examples that only DP-SGD may read."""

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        raise _not_covered("read client.data")

    def targets(self, indices: np.ndarray) -> Any:
        raise _not_covered("read client.data")


class _Interruptible(Wrapper):
    """Examples that are read only while the device agrees.

    A mean over the first rows alone would mislead, so it is whole or declined.
    """

    def __init__(self, source: Source, stop: StopCondition) -> None:
        super().__init__(source)
        self._stop = stop

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        if indices[0] and self._stop():
            raise DeclinedError(
                f"The device stopped after scoring {indices[0]} of {len(self)} examples: "
                f"{self._stop.reason}.",
                code="not-ready",
            )
        return self.source.take(indices)
