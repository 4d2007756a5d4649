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
WEIGHT_KEY = "fedet-weight"

_ALIASES = {"epochs": "local-epochs", "num-epochs": "local-epochs", "learning-rate": "lr"}
# Short keys that probably mean one of ours, but that another algorithm may use for its own ends.
_HINTS = {"mu": "proximal-mu", "wd": "weight-decay", "batch": "batch-size", "bs": "batch-size"}
# Keys that are usual in Flower apps, and look like typos but are not.
_FLOWER_KEYS = {"clipping-norm", "num-server-rounds", "server-learning-rate", "server-rounds"}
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


def _key(read: Callable[[Any], Any], default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundConfig:
    """The keys of a round's config that fedet acts on."""

    local_epochs: int = _key(_whole, 1)
    batch_size: int | None = _key(_whole)
    lr: float = _key(_real, 0.01)
    momentum: float = _key(_real, 0.0)
    dampening: float = _key(_real, 0.0)
    weight_decay: float = _key(_real, 0.0)
    nesterov: bool = _key(_flag, False)
    shuffle: bool = _key(_flag, True)
    drop_last: bool = _key(_flag, False)
    max_steps: int | None = _key(_whole)
    proximal_mu: float = _key(_real, 0.0)
    clip_norm: float | None = _key(_real)
    optimizer: str = _key(_word, "sgd")
    deadline_seconds: float | None = _key(_real)
    seed: int = _key(_whole, 0)
    server_round: int | None = _key(_whole)

    @classmethod
    def parse(cls, config: Config) -> "RoundConfig":
        """Read `config`. Other keys are left alone, with a warning if one looks like a typo."""
        _require_mapping(config)
        values: dict[str, Any] = {}
        typed: dict[str, str] = {}
        for key, value in config.items():
            name = canonical(key)
            if name not in _READERS:
                if meant := _near_miss(name):
                    message = f"The config key {key!r} is ignored. Did you mean {meant!r}?"
                    warnings.warn(message, FedetWarning, stacklevel=2)
                continue
            read = _READERS[name]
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
        return cls(**{name.replace("-", "_"): value for name, value in values.items()})

    def check(self, manifest: Manifest) -> None:
        """Raise what `Trainer.fit` would on each client, so that a server need not ask them."""
        options = self.fit_options()
        whole("local-epochs", options.pop("epochs"), 1)
        if (size := options.pop("batch_size")) is not None:
            whole("batch-size", size, manifest.min_rows, manifest.batch_size)
        if (steps := options.pop("max_steps")) is not None:
            whole("max-steps", steps, 1)
        del options["shuffle"], options["drop_last"]
        FitOptions(**options, betas=(0.0, 0.0), eps=0.0)  # No config key sets these two.

    def fit_options(self) -> dict[str, Any]:
        """The settings that go to `Trainer.fit` as they are."""
        options = dict(vars(self))
        for name in ("deadline_seconds", "seed", "server_round"):
            del options[name]
        options["epochs"] = options.pop("local_epochs")
        return options


_READERS = {
    field.name.replace("_", "-"): field.metadata["read"]
    for field in dataclasses.fields(RoundConfig)
}
_WANTED = {
    _real: "a finite number",
    _whole: "a whole number",
    _flag: "true or false",
    _word: "a string",
}


def canonical(key: str) -> str:
    """The one spelling of a config key."""
    name = str(key).strip().lower().replace("_", "-")
    return _ALIASES.get(name, name)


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
    if name in _FLOWER_KEYS:
        return None
    close = difflib.get_close_matches(name, [*_READERS, *_ALIASES], n=1, cutoff=0.8)
    return close[0] if close else _HINTS.get(name)
