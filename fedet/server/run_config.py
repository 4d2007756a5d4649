"""Flower's run config in a run's options. Each of its keys takes effect, or is refused."""

import logging
from dataclasses import replace
from typing import Any

from fedet.aliases import Config
from fedet.errors import ConfigError
from fedet.server.flower.strategies import default_strategy
from fedet.server.options import Options
from fedet.server.plan import Plan
from fedet.wire.config import ROUNDS_IN_RUN_CONFIG, canonical, merged, sendable
from fedet.wire.run_config import beneath

_log = logging.getLogger("flwr")
_FRACTIONS = {
    "fraction-train": "fraction_train",
    "fraction-fit": "fraction_train",
    "fraction-evaluate": "fraction_evaluate",
}


def with_run_config(plan: Plan, run_config: Config) -> Options:
    """The plan's options, with the run config's values for those that are left open."""
    options, own = plan.options, plan.options.config

    def config(number: int) -> Config:
        given = sendable((own(number) if callable(own) else own) or {})
        if options.seed and "seed" in map(canonical, run_config):  # 0 is only the default.
            given = merged({"seed": options.seed}, given)
        whole = beneath(given, run_config, plan.program.manifest, is_fixed=not callable(own))
        if number == 1 and (added := {k: v for k, v in whole.items() if k not in given}):
            _log.info("From the run config: %s", added)
        return whole

    changes: dict[str, Any] = {"config": config if callable(own) else config(1)}
    fractions = {}
    for key, value in run_config.items():
        name, used = canonical(key), value
        if name in ROUNDS_IN_RUN_CONFIG:
            used = changes["rounds"] = options.rounds or _number(key, value)
        elif name == "fraction-evaluate" and options.evaluate_clients is False:
            used = 0
        elif name in _FRACTIONS and options.strategy is None:
            fractions[_FRACTIONS[name]] = _number(key, value)
        elif name == "fraction-evaluate":
            used = plan.strategy.setting("fraction_evaluate")
        elif name in _FRACTIONS and not (plan.fedbuff or plan.dp):  # These have their own option.
            used = plan.strategy.setting("fraction_train") or plan.strategy.setting("fraction_fit")
        if name == "fraction-evaluate" and options.evaluate_clients is None:
            changes["evaluate_clients"] = _number(key, value) > 0
            used = used if changes["evaluate_clients"] else value
        if used not in (None, value) and used != _number(key, value):
            raise ConfigError(
                f"Flower's run config has {key}={value!r:.80}, but the options of server_app come "
                f"to {used}. Pass it on to server_app or the strategy, or take it out."
            )
    if fractions:
        changes["strategy"] = default_strategy(**fractions)
    return replace(options, **changes)


def _number(key: str, value: Any) -> float:
    try:
        return int(number) if (number := float(value)).is_integer() else number
    except ValueError:
        raise ConfigError(f"Flower's run config has {key}={value!r:.80}, not a number.") from None
