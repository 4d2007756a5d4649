"""The keywords of `Trainer.fit`, and the transforms that they are shorthand for."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from fedet import optim
from fedet.checks import flag, real, whole
from fedet.errors import ConfigError
from fedet.optim.base import Chain, TransformLike, Weights
from fedet.optim.schedules import DECAYS, Schedule, WarmupThenDecay
from fedet.program import Manifest
from fedet.runtime.record_dp import RecordDP

_P = ParamSpec("_P")
_R = TypeVar("_R")

_ADAMS = {"adam": optim.adam, "adamw": optim.adamw}
_ADAMS_DEFAULTS = (0.9, 0.999), 1e-8
_OF_THE_OPTIMIZER = (
    "lr", "momentum", "dampening", "weight_decay", "nesterov", "betas", "eps", "lr_schedule",
    "warmup_steps",
)  # fmt: skip


@dataclasses.dataclass(kw_only=True)
class FitOptions:
    """The keywords of `Trainer.fit`, which documents them. Making one checks them."""

    epochs: int = 1
    steps: int | None = None
    max_steps: int | None = None
    max_epochs: int | None = None
    should_stop: Callable[[], bool] | None = None

    batch_size: int | None = None
    accumulate: int = 1
    shuffle: bool = True
    drop_last: bool = False
    seed: int | None = None
    cache_bytes: int = 2**26

    record_dp: RecordDP | None = None
    transform: TransformLike | None = None
    proximal_mu: float = 0.0
    proximal_exclude: Collection[str] = ()
    clip_norm: float | None = None

    optimizer: str | optim.Optimizer = "sgd"
    optimizer_state: dict[str, np.ndarray] | None = None
    lr: float = 0.01
    lr_schedule: str | Schedule = "constant"
    warmup_steps: int = 0
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        for name, low in (("epochs", 1), ("accumulate", 1), ("cache_bytes", 0)):
            setattr(self, name, whole(name, getattr(self, name), low))
        for name, low in (("steps", 1), ("max_steps", 1), ("max_epochs", 1), ("seed", 0)):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, whole(name, count, low))
        if self.steps is not None and self.epochs != 1:
            raise ConfigError(
                f"epochs={self.epochs} has no effect, because steps={self.steps} is set. Keep one "
                "of them, or use max_steps to end the epochs early."
            )
        flag("shuffle", self.shuffle)
        flag("drop_last", self.drop_last)
        if not (self.should_stop is None or callable(self.should_stop)):
            raise ConfigError(f"should_stop must be a function, not {self.should_stop!r}.")
        if not isinstance(self.record_dp, RecordDP | None):
            raise ConfigError(f"record_dp must be a fedet.RecordDP, not {self.record_dp!r:.80}.")
        if not isinstance(self.optimizer_state, dict | None):
            raise ConfigError(f"optimizer_state must be a dict, not {self.optimizer_state!r:.80}.")
        exclude = self.proximal_exclude
        if isinstance(exclude, str) or not isinstance(exclude, Collection):
            raise ConfigError(f"proximal_exclude must hold names, not be {exclude!r}.")
        self.chain({})

    def rows(self, manifest: Manifest) -> int:
        """The rows of a full batch."""
        size = manifest.batch_size if self.batch_size is None else self.batch_size
        return whole("batch_size", size, manifest.min_rows, manifest.batch_size)

    def chain(self, start: Weights) -> tuple[Chain, optim.Optimizer]:
        """The transforms of a step, and its optimiser, for a `fit` that begins at `start`."""
        links = list(optim.chain(*([] if self.transform is None else [self.transform])).links)
        last = links.pop() if links and isinstance(links[-1], optim.Optimizer) else None
        if mu := real("proximal_mu", self.proximal_mu):
            anchor = {name: start[name] for name in start if name not in self.proximal_exclude}
            links.append(optim.proximal(anchor, mu))
        if self.clip_norm is not None:
            if real("clip_norm", self.clip_norm) == 0:
                raise ConfigError("clip_norm must be above 0. Use None to switch clipping off.")
            links.append(optim.clip_by_global_norm(self.clip_norm))
        if isinstance(last, optim.Optimizer):
            self._require_defaults("transform", "optimizer", *_OF_THE_OPTIMIZER)
            return optim.chain(*links), last
        return optim.chain(*links), self._optimizer

    @functools.cached_property
    def _optimizer(self) -> optim.Optimizer:
        if isinstance(self.optimizer, optim.Optimizer):
            self._require_defaults("optimizer", *_OF_THE_OPTIMIZER)
            return self.optimizer
        if self.optimizer not in ("sgd", *_ADAMS):
            raise ConfigError(
                f"optimizer must be 'sgd', 'adam' or 'adamw', not {self.optimizer!r:.80}."
            )
        shared: dict[str, Any] = {"weight_decay": self.weight_decay, "schedule": self._schedule()}
        if self.optimizer != "sgd" and (self.momentum or self.dampening or self.nesterov):
            raise ConfigError(
                "momentum, dampening and nesterov belong to SGD. Adam takes betas, which are "
                "beta1 and beta2 in a round config."
            )
        if self.optimizer != "sgd":
            return _ADAMS[self.optimizer](self.lr, betas=self.betas, eps=self.eps, **shared)
        if type(self.betas) is not tuple or (self.betas, self.eps) != _ADAMS_DEFAULTS:
            optim.adam(betas=self.betas, eps=self.eps)  # A bad value is refused even if unused.
        return optim.sgd(
            self.lr,
            momentum=self.momentum,
            dampening=self.dampening,
            nesterov=self.nesterov,
            **shared,
        )

    def _schedule(self) -> Schedule:
        if callable(self.lr_schedule):
            self._require_defaults("lr_schedule", "warmup_steps")
            return self.lr_schedule
        if self.lr_schedule not in list(DECAYS):
            raise ConfigError(
                f"lr_schedule must be one of {list(DECAYS)}, not {self.lr_schedule!r:.80}."
            )
        return WarmupThenDecay(self.lr_schedule, self.warmup_steps)

    def _require_defaults(self, owner: str, *names: str) -> None:
        """Refuse keywords that an object given as `owner` would silently override."""
        for name in names:
            if (value := getattr(self, name)) != getattr(FitOptions, name):
                raise ConfigError(
                    f"{name}={value!r:.80} has no effect, because what was given as {owner}= has "
                    "its own. Set it there, and leave the keyword out."
                )


def overridden(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords `own`, and those of `defaults` that they do not replace in any way."""
    replaced: set[str] = set()
    links = () if own.get("transform") is None else optim.chain(own["transform"]).links
    if any(isinstance(each, optim.Optimizer) for each in (own.get("optimizer"), *links[-1:])):
        replaced |= {"optimizer", *_OF_THE_OPTIMIZER}
    if own.get("optimizer") in list(_ADAMS):
        replaced |= {"momentum", "dampening", "nesterov"}
    if callable(own.get("lr_schedule")):
        replaced.add("warmup_steps")
    if "epochs" in own or "steps" in own:
        replaced |= {"epochs", "steps"}
    return {name: value for name, value in defaults.items() if name not in replaced} | dict(own)


def takes(
    options: Callable[_P, Any],
) -> Callable[[Callable[..., _R]], Callable[Concatenate[Any, Any, _P], _R]]:
    """Show the keywords of `options` in place of a method's ``**``, to `help` and to editors."""

    def decorate(method: Any) -> Any:
        own = inspect.signature(method)
        keywords = inspect.signature(options).parameters.values()
        method.__signature__ = own.replace(parameters=[*[*own.parameters.values()][:-1], *keywords])
        return method

    return decorate
