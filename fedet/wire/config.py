"""The round config, read as people type it."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fedet.aliases import Config
from fedet.checks import whole
from fedet.errors import ConfigError
from fedet.program import Manifest
from fedet.runtime.options import FitOptions

_ALIASES = {"epochs": "local-epochs", "num-epochs": "local-epochs", "learning-rate": "lr"}
# What other libraries call our keys. Someone's own algorithm may use these for its own ends.
_HINTS = {
    "accumulate": "gradient-accumulation-steps accumulate-grad-batches accumulation-steps",
    "batch-size": "batch bs train-batch-size per-device-train-batch-size local-batch-size",
    "beta1 beta2": "beta betas adam-beta1 adam-beta2 beta-1 beta-2 b1 b2",
    "clip-norm": "clip max-grad-norm max-norm grad-clip gradient-clip-val clip-grad-norm",
    "eps": "epsilon adam-epsilon adam-eps",
    "local-epochs": "num-train-epochs n-epochs max-epochs num-local-epochs",
    "local-steps": "steps num-steps local-iterations num-local-steps",
    "lr": "eta local-lr client-lr",
    "lr-schedule": "schedule scheduler lr-scheduler-type",
    "optimizer": "optim opt",
    "proximal-mu": "mu",
    "warmup-steps": "warmup warmup-ratio num-warmup-steps",
    "weight-decay": "wd l2",
}
_MEANT = {key: ours.split() for ours, keys in _HINTS.items() for key in keys.split()}
# What Flower's own strategies, wrappers, workflows and mods send or read.
_FLOWER_KEYS = {"clipping-norm", "current-round"}
# A Flower app's run config has these, and many apps send all of it.
ROUNDS_IN_RUN_CONFIG = {"num-server-rounds", "server-rounds"}
_KNOWN = _FLOWER_KEYS | ROUNDS_IN_RUN_CONFIG
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _real(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if type(value) is int or (isinstance(value, str) and value.isdigit()):
        return int(value)
    if not (number := _real(value)).is_integer():
        raise ValueError
    return int(value if isinstance(value, np.integer) else number)


def _flag(value: Any) -> bool:
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    if float(value) not in (0, 1):
        raise ValueError
    return bool(float(value))


def _word(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value.strip().lower()


def _key(read: Callable[[Any], Any], default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundConfig:
    """The keys of a round's config that fedet acts on.

    Attributes:
        others: The keys that neither fedet nor Flower knows, as they were typed.
    """

    local_epochs: int = _key(_whole, 1)
    local_steps: int | None = _key(_whole)
    max_steps: int | None = _key(_whole)
    batch_size: int | None = _key(_whole)
    accumulate: int = _key(_whole, 1)
    shuffle: bool = _key(_flag, True)
    drop_last: bool = _key(_flag, False)
    proximal_mu: float = _key(_real, 0.0)
    clip_norm: float | None = _key(_real)
    optimizer: str = _key(_word, "sgd")
    lr: float = _key(_real, 0.01)
    lr_schedule: str = _key(_word, "constant")
    warmup_steps: int = _key(_whole, 0)
    momentum: float = _key(_real, 0.0)
    dampening: float = _key(_real, 0.0)
    weight_decay: float = _key(_real, 0.0)
    nesterov: bool = _key(_flag, False)
    beta1: float = _key(_real, 0.9)
    beta2: float = _key(_real, 0.999)
    eps: float = _key(_real, 1e-8)
    deadline_seconds: float | None = _key(_real)
    seed: int = _key(_whole, 0)
    server_round: int | None = _key(_whole)
    others: Config = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def parse(cls, config: Config) -> "RoundConfig":
        """Read `config`, or raise if a value cannot be read. `check` looks at their ranges."""
        require_mapping(config)
        values: dict[str, Any] = {}
        typed: dict[str, str] = {}
        others = {}
        for key, value in config.items():
            name = canonical(key)
            if name not in _KEYS:
                is_flowers = name in _KNOWN and (name != "clipping-norm" or key == "clipping_norm")
                if not is_flowers and not name.startswith("fedet-"):
                    others[key] = value
                continue
            read = _KEYS[name].metadata["read"]
            try:
                parsed = read(value)
            except (TypeError, ValueError, OverflowError):
                raise ConfigError(
                    f"The config key {key!r} is {value!r}, but must be {_WANTED[read]}."
                ) from None
            if values.setdefault(name, parsed) != parsed:
                raise ConfigError(
                    f"The config sets {typed[name]!r} to {values[name]!r} and {key!r} to "
                    f"{parsed!r}, but they are one setting. Keep one of them."
                )
            typed[name] = key
        if values.get("deadline-seconds", 1) <= 0:
            raise ConfigError(
                f"deadline-seconds is {values['deadline-seconds']}, but must be above 0. "
                "Leave it out for no deadline."
            )
        return cls(**{_KEYS[name].name: value for name, value in values.items()}, others=others)

    def check(self, manifest: Manifest) -> None:
        """Raise what `Trainer.fit` would on each client, so that a server need not ask them."""
        for key in ("local-epochs", "local-steps", "max-steps"):
            if (count := getattr(self, _KEYS[key].name)) is not None:
                whole(key, count, 1)
        if self.batch_size is not None:
            whole("batch-size", self.batch_size, manifest.min_rows, manifest.batch_size)
        FitOptions(**self.fit_options)

    @functools.cached_property
    def fit_options(self) -> Mapping[str, Any]:
        """The keywords for `Trainer.fit`. The caller adds the seed and what stops it early."""
        options = {name: value for name, value in vars(self).items() if name in _KEYWORDS}
        del options["seed"]
        options["epochs"] = self.local_epochs if self.local_steps is None else 1
        return options | {"steps": self.local_steps, "betas": (self.beta1, self.beta2)}

    def require_effect(self) -> None:
        """Refuse a key that another one leaves with no effect, or that looks like a typo."""
        changed = {key for key, field in _KEYS.items() if vars(self)[field.name] != field.default}
        if {"local-steps", "local-epochs"} <= changed:
            raise ConfigError(
                "The config sets both 'local-steps' and 'local-epochs', and only one can decide "
                "how long a client trains. Keep one, or cap the epochs with 'max-steps'."
            )
        if self.optimizer == "sgd" and (keys := sorted(changed & ADAM_KEYS)):
            raise ConfigError(
                f"The config key {keys[0]!r} belongs to Adam, and the optimizer is 'sgd'. Set "
                "'optimizer' to 'adam', or leave the key out."
            )
        for key in self.others:
            if meant := _near_miss(canonical(key)):
                raise ConfigError(
                    f"The config key {key!r} is not one of fedet's. Did you mean {meant!r}? If it "
                    "is your own, give it a name that is less alike."
                )


def unread(keys: Iterable[str]) -> ConfigError:
    """The error for keys of the config that nothing reads."""
    key = next(iter(keys))
    ours = " and ".join(map(repr, resembled(key)))
    way_out = f"Did you mean {ours}?" if ours else "Leave it out."
    return ConfigError(f"Nothing reads the config key {key!r:.80}, so it has no effect. {way_out}")


_KEYS = {f.name.replace("_", "-"): f for f in dataclasses.fields(RoundConfig) if f.metadata}
_KEYWORDS = {field.name for field in dataclasses.fields(FitOptions)}
ADAM_KEYS = {"beta1", "beta2", "eps"}
TRAINING_KEYS = {key: field.default for key, field in _KEYS.items() if key != "server-round"}
"""The keys that a user sets, with their defaults. Each comes after those that it depends on."""
_WANTED = {
    _real: "a finite number",
    _whole: "a whole number",
    _flag: "true or false",
    _word: "a string",
}


@functools.lru_cache(maxsize=256, typed=True)
def canonical(key: str) -> str:
    """The one spelling of a config key."""
    name = str(key).strip().lower().replace("_", "-")
    return _ALIASES.get(name, name)


def resembled(key: str) -> list[str]:
    """The training keys that `key` may stand for: as a typo, or as another library's word."""
    if (name := canonical(key)) in _KNOWN:
        return []
    meant = _MEANT.get(name) or (canonical(_near_miss(name) or name),)
    return [each for each in meant if each in TRAINING_KEYS]


def sendable(config: Config) -> dict[str, Any]:
    """A user's config as the built-in scalars that both of Flower's APIs carry.

    A key whose value is None is left out.
    """
    require_mapping(config)
    plain = {}
    for key, value in config.items():
        if value is None:
            continue
        plain[key] = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            plain[key] = str(value)  # A record's integers have 64 bits, and a seed may have more.
        if not isinstance(key, str) or not isinstance(plain[key], bool | int | float | str | bytes):
            raise ConfigError(
                f"The config has {key!r}: {value!r}, which Flower cannot send. Keys must be "
                "strings, and values numbers, booleans, strings or bytes."
            )
    return plain


def merged(defaults: Config, own: Config) -> dict[str, Any]:
    """Both configs as one. A key of `own` wins under any spelling."""
    changed = {key: value for key, value in own.items() if defaults.get(key) != value}
    taken = {canonical(key) for key in changed}
    return {key: value for key, value in defaults.items() if canonical(key) not in taken} | changed


def require_mapping(config: object) -> Config:
    if not isinstance(config, Mapping):
        raise ConfigError(f"config is {config!r:.80}, but must be a dict such as {{'lr': 0.01}}.")
    return config


@functools.lru_cache(maxsize=256)
def _near_miss(name: str) -> str | None:
    if name in _MEANT:
        return None
    close = difflib.get_close_matches(name, [*_KEYS, *_ALIASES], n=1, cutoff=0.85)
    return close[0] if close else None
