"""Flower's run config in a run's plan.

A current client reads the run config by itself. The server does too, so that the keys also reach
older devices, outrank its defaults, stand in the history, and are warned of where the run began.
"""

import functools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace

from fedet.aliases import Config
from fedet.errors import FedetWarning
from fedet.server.flower import strategies
from fedet.server.plan import Plan
from fedet.wire.config import ROUNDS_IN_RUN_CONFIG, canonical, merged, sendable
from fedet.wire.run_config import beneath

_log = logging.getLogger("flwr")

_TRAINING = ("fraction_train", "fraction_fit")  # The Message API's name, and the legacy one.
_FRACTIONS = {
    "fraction-train": _TRAINING,
    "fraction-fit": _TRAINING,
    "fraction-evaluate": ("fraction_evaluate",),
}


def with_run_config(plan: Plan, run_config: Config) -> Plan:
    """`plan`, with the training keys of `run_config` beneath those of its own config."""
    if not run_config:
        return plan
    own, manifest = plan.config, plan.program.manifest

    @functools.cache
    def once(text: str) -> None:
        warnings.warn(text, FedetWarning, stacklevel=2)

    @functools.cache
    def config(number: int) -> Config:
        given = sendable((own(number) if callable(own) else own) or {})
        if plan.seed and "seed" in map(canonical, run_config):  # A seed of 0 is only the default.
            given = merged({"seed": plan.seed}, given)
        whole, ignored = beneath(given, run_config, manifest, is_fixed=not callable(own))
        for text in ignored:
            once(text)
        if number == 1 and (added := {k: v for k, v in whole.items() if k not in given}):
            _log.info("From the run config: %s", added)
        return whole

    for key, reason in _not_passed_on(plan, run_config):
        once(f"The run config's {key}={run_config[key]!r:.80} is ignored, because {reason}")
    return replace(plan, config=config if callable(own) else config(1))


def _not_passed_on(plan: Plan, run_config: Config) -> Iterator[tuple[str, str]]:
    """The server's keys in Flower's quickstart, which only the app's own code can apply."""
    for key, value in run_config.items():
        name = canonical(key)
        if name in ROUNDS_IN_RUN_CONFIG and str(value) != str(plan.rounds):
            yield key, f"server_app has rounds={plan.rounds}. Pass it as rounds=."
        elif name == "fraction-evaluate" and not plan.evaluate_clients:
            if value != 0:
                yield key, "no client evaluates. Pass evaluate_clients=True."
        elif _FRACTIONS.get(name) is _TRAINING and (
            plan.fedbuff or strategies.dp_wrapper(plan.strategy)
        ):
            continue  # These choose their clients by an option of their own, which it may have set.
        else:
            for option in _FRACTIONS.get(name, ()):
                if (used := strategies.setting(plan.strategy, option)) not in (None, value):
                    yield key, f"the strategy has {option}={used}. Pass it to the strategy."
