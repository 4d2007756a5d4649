"""The round config, read as people type it."""

import dataclasses
import difflib
import functools
import hashlib
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedet.aliases import Config
from fedet.checks import whole
from fedet.errors import ConfigError, FedetWarning
from fedet.program import Manifest
from fedet.runtime.options import FitOptions

# Keys that fedet's server sets for fedet's clients. Other clients ignore them.
PROGRAM_KEY = "fedet-program"
COMPRESSION_KEY = "fedet-compression"
ROUNDS_KEY = "fedet-rounds"
WEIGHT_KEY = "fedet-weight"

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
_FLOWER_KEYS = {
    "clipping-norm",
    "current-round",
    "dpfedavg-adaptive-clip-enabled",
    "dpfedavg-clip-norm",
    "dpfedavg-noise-stddev",
}
# A Flower app's run config has these, and many apps send all of it.
ROUNDS_IN_RUN_CONFIG = {"num-server-rounds", "server-rounds"}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _real(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if not (number := _real(value)).is_integer():
        raise ValueError
    exact = isinstance(value, numbers.Integral) or (isinstance(value, str) and value.isdigit())
    return int(value) if exact else int(number)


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


def _key(read: Callable[[Any], Any], default: Any = None, *, newer: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"read": read, "newer": newer})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundConfig:
    """The keys of a round's config that fedet acts on.

    Attributes:
        others: The keys that neither fedet nor Flower knows, as they were typed.
    """

    local_epochs: int = _key(_whole, 1)
    local_steps: int | None = _key(_whole, newer=True)
    max_steps: int | None = _key(_whole)
    batch_size: int | None = _key(_whole)
    accumulate: int = _key(_whole, 1, newer=True)
    shuffle: bool = _key(_flag, True)
    drop_last: bool = _key(_flag, False)
    proximal_mu: float = _key(_real, 0.0)
    clip_norm: float | None = _key(_real)
    optimizer: str = _key(_word, "sgd")
    lr: float = _key(_real, 0.01)
    lr_schedule: str = _key(_word, "constant", newer=True)
    warmup_steps: int = _key(_whole, 0, newer=True)
    momentum: float = _key(_real, 0.0)
    dampening: float = _key(_real, 0.0)
    weight_decay: float = _key(_real, 0.0)
    nesterov: bool = _key(_flag, False)
    beta1: float = _key(_real, 0.9, newer=True)
    beta2: float = _key(_real, 0.999, newer=True)
    eps: float = _key(_real, 1e-8, newer=True)
    deadline_seconds: float | None = _key(_real)
    seed: int = _key(_whole, 0)
    server_round: int | None = _key(_whole)
    others: Config = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def parse(cls, config: Config) -> "RoundConfig":
        """Read `config`, or raise if a value cannot be read. `check` looks at their ranges."""
        _require_mapping(config)
        values: dict[str, Any] = {}
        typed: dict[str, str] = {}
        others = {}
        for key, value in config.items():
            name = canonical(key)
            if name not in _KEYS:
                if name not in _FLOWER_KEYS and not name.startswith("fedet-"):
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
        FitOptions(**self.fit_options())

    def fit_options(self) -> dict[str, Any]:
        """The keywords for `Trainer.fit`. The caller adds the seed and what stops it early."""
        options = {name: value for name, value in vars(self).items() if name in _KEYWORDS}
        del options["seed"]
        options["epochs"] = self.local_epochs if self.local_steps is None else 1
        return options | {"steps": self.local_steps, "betas": (self.beta1, self.beta2)}

    @property
    def newer_keys(self) -> frozenset[str]:
        """Those of `NEWER_KEYS` that change how this config trains."""
        return (self._changed() & NEWER_KEYS) - self._overridden().keys()

    def unread(self, read_elsewhere: bool) -> dict[str, str]:
        """A warning's text for each key that has no effect.

        Args:
            read_elsewhere: Whether a user's mod or algorithm might read `others`. Of those, only
                one that looks like a typo is then named.
        """
        reasons = self._overridden()
        for key in self.others:
            name = canonical(key)
            if meant := _near_miss(name):
                reasons[key] = f". Did you mean {meant!r}?"
            elif not read_elsewhere and name not in ROUNDS_IN_RUN_CONFIG:
                ours = " and ".join(map(repr, _MEANT.get(name, ())))
                hint = f" Did you mean {ours}?" if ours else ""
                reasons[key] = f", because nothing reads it.{hint}"
        return {key: f"The config key {key!r} is ignored{why}" for key, why in reasons.items()}

    def warn_of_unread(self, read_elsewhere: bool) -> None:
        """Give a `FedetWarning` for each key of `unread`."""
        for message in self.unread(read_elsewhere=read_elsewhere).values():
            warnings.warn(message, FedetWarning, stacklevel=2)

    def _changed(self) -> frozenset[str]:
        return frozenset(key for key, f in _KEYS.items() if getattr(self, f.name) != f.default)

    def _overridden(self) -> dict[str, str]:
        """Our own keys that another one leaves with no effect, and why."""
        reasons = {}
        if self.local_steps is not None:
            reasons["local-epochs"] = ", because 'local-steps' is set."
        if self.optimizer == "sgd":
            why = ", because it belongs to Adam, and the optimizer is 'sgd'."
            reasons |= dict.fromkeys(("beta1", "beta2", "eps"), why)
        return {key: why for key, why in reasons.items() if key in self._changed()}


_KEYS = {f.name.replace("_", "-"): f for f in dataclasses.fields(RoundConfig) if f.metadata}
_KEYWORDS = {field.name for field in dataclasses.fields(FitOptions)}
NEWER_KEYS = frozenset(key for key, field in _KEYS.items() if field.metadata["newer"])
"""The keys that a client of fedet's first release ignores without a word."""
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
    if (name := canonical(key)) in _FLOWER_KEYS:
        return []
    meant = _MEANT.get(name) or (canonical(_near_miss(name) or name),)
    return [each for each in meant if each in TRAINING_KEYS]


def sendable(config: Config) -> dict[str, Any]:
    """A user's config as the built-in scalars that both of Flower's APIs carry.

    A key whose value is None is left out.
    """
    _require_mapping(config)
    plain = {}
    for key, value in config.items():
        if value is None:
            continue
        plain[key] = value.item() if isinstance(value, np.generic) else value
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


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on every part, and is the same in every process."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "little")


def _require_mapping(config: object) -> None:
    if not isinstance(config, Mapping):
        raise ConfigError(f"config is {config!r:.80}, but must be a dict such as {{'lr': 0.01}}.")


@functools.lru_cache(maxsize=256)
def _near_miss(name: str) -> str | None:
    if name in _MEANT or name in ROUNDS_IN_RUN_CONFIG or name == "server-learning-rate":
        return None
    close = difflib.get_close_matches(name, [*_KEYS, *_ALIASES], n=1, cutoff=0.8)
    return close[0] if close else None
