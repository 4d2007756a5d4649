"""A hub's runs, as files."""

import shutil
from pathlib import Path
from typing import Any, Literal

from fedet.data.parts import examples_at
from fedet.errors import ConfigError
from fedet.fleet.hub import Hub
from fedet.node.records import Record
from fedet.program import load

TRAINING = "training.json"


class Training(Record):
    """What `fedet fleet train` was told.

    Attributes:
        options: Arguments of `server_app` that need no building.
        folder: Where the command ran, and `app` is found.
        start: The run whose model this one starts from.
        has_limits: Whether its DP limits each device's participation.
    """

    options: dict[str, Any] = {}
    algorithms: list[str] = []
    central_dp: str | None = None
    secagg: bool = False
    app: str | None = None
    folder: Path
    start: int | None = None
    has_limits: bool = False


class Progress(Record):
    """The next round waits for `needs` devices. Limits on participation bar those in `barred`."""

    round: int = 0
    rounds: int = 0
    summary: str | None = None
    needs: int = 0
    barred: list[int] = []


class Outcome(Record):
    state: Literal["finished", "failed", "stopped"]
    message: str


class Run:
    """A `run_dir`, with all that it takes to start the run again."""

    def __init__(self, hub: Hub, number: int) -> None:
        self.hub, self.number = hub, number
        self.folder = hub.folder / "runs" / str(number)
        self.program, self.test = self.folder / "model.pte", self.folder / "test"
        self.log, self.progress = self.folder / "log.txt", self.folder / "progress.json"
        self.findings = self.folder / "findings.json"
        self._outcome = self.folder / "outcome.json"

    @classmethod
    def latest(cls, hub: Hub) -> "Run | None":
        names = (path.parent.name for path in hub.folder.glob(f"runs/*/{TRAINING}"))
        number = max((int(name) for name in names if name.isdecimal()), default=0)
        return cls(hub, number) if number else None

    @property
    def training(self) -> Training:
        return Training.read(self.folder / TRAINING)

    @property
    def outcome(self) -> Outcome | None:
        """None until the run has ended."""
        return Outcome.read(self._outcome) if self._outcome.exists() else None

    def examples(self, path: Path) -> Any:
        """Those at `path`, as this run's program takes them."""
        if (found := examples_at(path, load(self.program).manifest.target_name)) is None:
            raise ConfigError(f"There are no examples in {path}.")
        return found

    def end(self, state: Literal["finished", "failed", "stopped"], message: str) -> None:
        """The first outcome stands. Call it under the hub's lock "change"."""
        if self.outcome is None:
            Outcome(state=state, message=message).write(self._outcome)
        self.remove_spent_noise()

    def remove_spent_noise(self) -> None:
        """Correlated noise is a secret that serves only to resume, and an ended run never does."""
        if self.outcome:
            for path in self.folder.glob("noise-*"):
                path.unlink(missing_ok=True)
            for path in self.folder.glob(".noise-*"):  # One that was being written.
                shutil.rmtree(path, ignore_errors=True)
