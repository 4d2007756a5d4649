"""A run's settings as its history holds them, and what a resumed run must have in common."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from fedet.errors import ConfigError
from fedet.server.dp import DPStrategy
from fedet.server.plan import Plan
from fedet.wire.arrays import from_record
from fedet.wire.config import canonical
from fedet.wire.tensors import as_float

# A resumed run may have other values for these, since they change no round's result.
_FREE = {"rounds", "timeout", "keep_best", "engine", "workers"}
# And for these, if it has rounds left to train with them.
_FOR_LATER_ROUNDS = {"dp", "record_dp", "quorum"}
# `central_dp` draws the clients itself, and overwrites these in the strategy that it wraps.
_SAMPLING = {"fraction_train", "min_train_nodes", "min_available_nodes"}


def settings_of(plan: Plan) -> dict[str, Any]:
    options, layers = plan.options, plan.strategy.layers[bool(plan.dp) :]
    hidden = _SAMPLING if isinstance(plan.strategy.layers[0], DPStrategy) else ()
    return {
        "program": plan.program.digest,
        "initial": _digest(options.initial),
        "strategy": [_describe(s, hidden) for s in ([plan.fedbuff] if plan.fedbuff else layers)],
        "dp": plan.dp and _describe(plan.dp, {"on_release"}),
        "algorithm": options.algorithm and _describe(options.algorithm),
        "config": "a function of the round" if callable(options.config) else options.config,
        "personal": sorted(plan.schema.personal),
        "rounds": plan.rounds,
        **{
            name: getattr(options, name)
            for name in (
                "weighting",
                "compression",
                "secagg",
                "quorum",
                "timeout",
                "seed",
                "keep_best",
            )
        },
        **plan.simulated.settings,
    }


def check_resumed(plan: Plan, settings: dict[str, Any], lines: Sequence[Any], done: int) -> None:
    """Refuse to pass off the `done` rounds in `lines` as those of other settings."""
    if plan.rounds < done:
        raise ConfigError(
            f"Cannot resume with rounds={plan.rounds}: the run has done {done}, and keeps only the "
            "last model. Ask for at least that many, or name another run_dir."
        )
    free = _FREE | (_FOR_LATER_ROUNDS if done < plan.rounds else set())
    last = next((line for line in reversed(lines) if line["type"] == "run"), None)
    before = last["settings"] if last else {}
    if "dp" not in before:  # A history of version 1 describes the strategy otherwise.
        before = {key: before[key] for key in ("config", "compression") if key in before}
    # A function may go by how the run went, so it decides only the rounds that are still to come.
    if callable(plan.options.config):
        free.add("config")
    for key, value in before.items():
        ours = settings.get(key)
        if key == "config":
            value, ours = _keys(value), _keys(ours)
        if key not in free and ours != value:
            raise _differs(key, value, ours)
    if callable(plan.options.config) and done == plan.rounds:
        for line in (line for line in lines if line["type"] == "round" and line["round"] <= done):
            sent, ours = _keys(line.get("config")), _keys(plan.round_config(line["round"]))
            if any(sent.get(key) != value for key, value in ours.items()):
                raise _differs(f"config in round {line['round']}", sent, ours)


def _differs(key: str, theirs: object, ours: object) -> ConfigError:
    return ConfigError(
        f"Cannot resume: the run's {key} was {theirs!r:.300}, and this one's is {ours!r:.300}. Use "
        "the same, or name another run_dir. To change the config from some round on, give a "
        "function of the round."
    )


def _keys(config: Any) -> Any:
    if isinstance(config, str):
        return config
    return {canonical(key): str(value) for key, value in (config or {}).items()}


def _describe(thing: object, hidden: Collection[str] = ()) -> dict[str, Any]:
    """Its class and its public settings. A function stands as its name."""
    settings = {
        name: getattr(value, "__name__", type(value).__name__) if callable(value) else value
        for name, value in vars(thing).items()
        if (callable(value) or isinstance(value, int | float | str | tuple)) and name[0] != "_"
        if name not in hidden
    }
    return {"class": type(thing).__name__, **settings}


def _digest(initial: Any) -> str | None:
    if initial is None:
        return None
    digest = hashlib.sha256()
    for _, array in sorted(
        (from_record(initial) if hasattr(initial, "to_numpy_ndarrays") else initial).items()
    ):
        digest.update(as_float(array).tobytes())
    return digest.hexdigest()[:16]
