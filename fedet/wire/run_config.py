"""The training keys of Flower's run config, which stand beneath a request's own."""

from typing import Any

from fedet.aliases import Config
from fedet.errors import ConfigError
from fedet.program import Manifest
from fedet.wire.config import ADAM_KEYS, TRAINING_KEYS, RoundConfig, canonical, resembled


def beneath(
    own: Config, run_config: Config, manifest: Manifest, *, is_fixed: bool = False
) -> dict[str, Any]:
    """`own` with the training keys that it leaves open. One that would have no effect is refused.

    Args:
        is_fixed: Whether `own` is known to be the same in every round. If not, a value of its own
            may be a schedule that starts from the run config's, and only a default is suspect.
    """
    given = {key: value for key, value in run_config.items() if canonical(key) in TRAINING_KEYS}
    taken = set(map(canonical, own))
    config = {canonical(k): v for k, v in given.items() if canonical(k) not in taken} | dict(own)
    try:
        wanted, settings = RoundConfig.parse(given), RoundConfig.parse(config)
        settings.check(manifest)
        settings.require_effect()
        for key, value in given.items():
            field, default = canonical(key).replace("-", "_"), TRAINING_KEYS[canonical(key)]
            sent = getattr(settings, field)
            if sent != getattr(wanted, field) and (is_fixed or sent == default):
                raise ConfigError(f"It has {key}={value!r:.80}, but the server sends {sent!r}.")
        _refuse_lookalikes(run_config, config, settings)
    except ConfigError as error:
        raise ConfigError(
            f"Flower's run config cannot apply. {error} If the app uses that key for its own ends, "
            "give it another name."
        ) from error
    return config


def _refuse_lookalikes(run_config: Config, config: Config, settings: RoundConfig) -> None:
    """Keys such as `train.lr` or `local-epoch`, unless the app has passed them on."""
    settled = set(map(canonical, config))
    if settings.optimizer == "sgd":
        settled |= ADAM_KEYS  # `epsilon` and `beta-1` are then those of DP and of a strategy.
    for key in run_config:
        meant = resembled(key.rpartition(".")[2])  # Flower flattens nested tables with dots.
        if meant and settled.isdisjoint([canonical(key), *meant]):
            raise ConfigError(
                f"fedet does not read {key!r:.80}. Did you mean {' and '.join(map(repr, meant))}?"
            )
