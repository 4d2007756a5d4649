"""A fleet's releases. Each names the run whose model it is."""

import contextlib
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

import fedet
from fedet.aliases import Tensors
from fedet.data import Names
from fedet.errors import ConfigError, DataError
from fedet.fleet.hub import Hub
from fedet.fleet.runs import Run
from fedet.node.records import Record
from fedet.runtime.metrics import tolerant
from fedet.server.best import Goal
from fedet.server.plan import Plan


class Release(BaseModel):
    number: int
    run: int
    program: str
    scores: dict[str, float] = {}
    epsilon: float | None = None
    made_at: float = Field(default_factory=time.time)


class Releases(Record):
    """Change them only under the hub's lock "change"."""

    current: int | None = None
    releases: list[Release] = []

    @classmethod
    def of(cls, hub: Hub) -> "Releases":
        return cls.read_or_new(hub.folder / "releases.json")

    @property
    def served(self) -> Release | None:
        return None if self.current is None else self.releases[self.current - 1]

    def serve(self, hub: Hub, number: int) -> None:
        if not 1 <= number <= len(self.releases):
            known = f"releases 1 to {len(self.releases)}" if self.releases else "no release yet"
            raise ConfigError(f"There is no release {number}. The fleet has {known}.")
        if not (program := Run(hub, self.releases[number - 1].run).program).exists():
            raise ConfigError(f"Release {number} needs {program.parent}. Restore that folder.")
        self.current = number
        self.write(hub.folder / "releases.json")


class Model(NamedTuple):
    """A run's best model if it keeps one, or else its last.

    Attributes:
        scores: On the devices' own test data, if they scored it.
        is_whole: Whether it lacks no personal tensors, so that the server can score it.
    """

    program: fedet.Program
    arrays: Tensors
    names: Names
    algorithm: str | None
    scores: dict[str, float]
    is_whole: bool

    def scores_on(self, test: Any, metrics: Mapping[str, Any]) -> dict[str, float]:
        trainer = fedet.Trainer(self.program, names=self.names or None)
        trainer.load_state_dict(trainer.state_dict() | self.arrays)
        result = trainer.evaluate(test, metrics=tolerant(metrics, {}))
        return {"loss": result.loss} | {k: v for k, v in result.metrics.items() if math.isfinite(v)}


def model_of(run: Run) -> Model:
    saved = fedet.load_run(run.folder)
    best = None if saved.settings["personal"] else saved.best  # Devices keep only their latest.
    if (arrays := (best or saved).state_dict) is None:
        raise ConfigError(f"Run {run.number} has trained no model.")
    record = saved.history[best.round - 1 if best else -1]
    scores = {} if record.client_loss is None else {"loss": record.client_loss}
    algorithm = (saved.settings["algorithm"] or {}).get("class")
    scores |= {name: value for name, value in record.client_metrics.items() if math.isfinite(value)}
    parts = arrays, saved.table_names, algorithm, scores
    is_personal = saved.settings["personal"] or (run.test.exists() and record.loss is None)
    return Model(fedet.load(run.program), *parts, is_whole=not is_personal)


def release(run: Run, scores: dict[str, float]) -> int:
    """Make a run's model the current release. Call it under the hub's lock "change"."""
    known = Releases.of(run.hub)
    number = next((each.number for each in known.releases if each.run == run.number), None)
    if number is None:
        number, digest = len(known.releases) + 1, fedet.load(run.program).digest
        fields = {"program": digest, "scores": scores, "epsilon": _epsilon(run, known)}
        known.releases.append(Release(number=number, run=run.number, **fields))  # type: ignore[arg-type]
    known.serve(run.hub, number)
    return number


def _epsilon(run: Run, known: Releases) -> float | None:
    """The sum over a run and those that it started from. None if any of them had no central DP."""
    before = [each.epsilon for each in known.releases if each.run == run.training.start]
    spent = [fedet.load_run(run.folder).epsilon, *before]
    return None if None in spent else sum(filter(None, spent))


def conclude(run: Run, plan: Plan) -> None:
    """End a run, and release its model unless that scores worse than the current release.

    Both are scored on the run's test, or else on the last --test, or else as their devices scored
    them. The run's `keep_best` decides, if both have that score.
    """
    test = plan.options.test
    with run.hub.lock("change"):
        if run.outcome:
            return
        served = Releases.of(run.hub).served
        runs = [run, Run(run.hub, served.run)] if served else [run]
        models = [model_of(each) for each in runs]
        scores = [model.scores for model in models]
        earlier = (Run(run.hub, number).test for number in range(run.number, 0, -1))
        with contextlib.suppress(DataError):  # The programs may take different examples.
            if test is None and (path := next(filter(Path.exists, earlier), None)):
                test = run.examples(path)
            if test is not None and all(model.is_whole for model in models):
                scores = [model.scores_on(test, plan.metrics) for model in models]
        # With that prefix, a goal asks for the devices' scores even where the server has its own.
        new, old = (
            {f"client_{name}": value for name, value in models[at].scores.items()} | scores[at]
            for at in (0, -1)
        )
        goals = plan.goal, Goal("accuracy", higher=True), Goal("loss", higher=False)
        goal = next((each for each in goals if each and each.name in new.keys() & old.keys()), None)
        if served and goal and goal.beats(old[name := goal.name], new[name]):
            message = (
                f"It is not released: its {name} is {new[name]:.4g}, and that of release "
                f"{served.number} is {old[name]:.4g}."
            )
        else:
            message = f"It is release {release(run, scores[0])}."
            if served and not goal:
                message += (
                    f" No --test or --evaluate-clients compared it with release {served.number}."
                )
        run.end("finished", message)
