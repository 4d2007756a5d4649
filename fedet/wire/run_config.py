"""The training keys of Flower's run config, which stand beneath a request's own.

The run config belongs to the app, which may use any name for its own ends. So a key that cannot
apply is a warning, where the same key in a request is an error.
"""

from collections.abc import Iterator
from typing import Any

from fedet.aliases import Config
from fedet.errors import ConfigError
from fedet.program import Manifest
from fedet.wire.config import TRAINING_KEYS, RoundConfig, canonical, resembled

_ADAM_KEYS = {"beta1", "beta2", "eps"}


def beneath(
    own: Config, run_config: Config, manifest: Manifest, *, is_fixed: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """`own` with the training keys that it leaves open, and a warning for each that is ignored.

    Args:
        is_fixed: Whether `own` is known to be the same in every round. If not, a value of its own
            may be a schedule that starts from the run config's, and only a default is suspect.
    """
    settings, taken = RoundConfig.parse(own), set(map(canonical, own))
    offered, reasons = {}, {}
    for key in _training_keys(run_config):
        name, value = canonical(key), run_config[key]
        if name in taken:
            sent = getattr(settings, name.replace("-", "_"))
            if (is_fixed or sent == TRAINING_KEYS[name]) and _differs(key, value, sent):
                reasons[key] = f", because the server sends {sent!r}."
        elif name == "local-steps" and "local-epochs" in taken:
            reasons[key] = ", because the server sends 'local-epochs'."
        else:
            offered[key] = value
    usable = offered
    if _fault({**own, **offered}, manifest):
        usable = {}
        for key, value in offered.items():
            if fault := _fault({**own, **usable, key: value}, manifest):
                reasons[key] = f". {fault}"
            else:
                usable[key] = value
    config = {canonical(key): value for key, value in usable.items()} | dict(own)
    reasons.update(_lookalikes(run_config, config))
    return config, [
        f"The run config's {key}={run_config[key]!r:.80} is ignored{why}"
        for key, why in reasons.items()
    ]


def _training_keys(run_config: Config) -> list[str]:
    """Each after those that it depends on, and fedet's own spelling before any other."""
    order = list(TRAINING_KEYS)
    keys = [key for key in run_config if canonical(key) in TRAINING_KEYS]
    return sorted(keys, key=lambda key: (order.index(canonical(key)), key not in order))


def _fault(config: Config, manifest: Manifest) -> str | None:
    try:
        RoundConfig.parse(config).check(manifest)
    except ConfigError as error:
        return str(error)
    return None


def _differs(key: str, value: Any, sent: Any) -> bool:
    try:
        return getattr(RoundConfig.parse({key: value}), canonical(key).replace("-", "_")) != sent
    except ConfigError:
        return True


def _lookalikes(run_config: Config, config: Config) -> Iterator[tuple[str, str]]:
    """Keys such as `train.lr` or `local-epoch`, unless the app has passed them on by our name."""
    settled = set(map(canonical, config))
    if RoundConfig.parse(config).optimizer == "sgd":
        settled |= _ADAM_KEYS  # `epsilon` and `beta-1` are then those of DP and of a strategy.
    for key in run_config:
        meant = resembled(key.rpartition(".")[2])  # Flower flattens nested tables with dots.
        if meant and canonical(key) not in TRAINING_KEYS and settled.isdisjoint(meant):
            yield key, f" by fedet. Did you mean {' and '.join(map(repr, meant))}?"
