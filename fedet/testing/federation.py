"""A user's ClientApp and strategy, run a round at a time."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Context

from fedet.aliases import Tensors
from fedet.checks import whole
from fedet.client.app import FedetClientApp
from fedet.errors import ConfigError, FedetError
from fedet.runtime.cache import ProgramLike
from fedet.server import RoundRecord, server_app
from fedet.server.flower.drivers import quiet_flower
from fedet.simulation.clients import App
from fedet.simulation.grid import LocalGrid
from fedet.simulation.jobs import Job, Outcome, run_job
from fedet.testing.faults import FAULTS, FaultMod
from fedet.wire.codes import LOST
from fedet.wire.protocol import Reply, Request


@dataclass(frozen=True, kw_only=True)
class Round(RoundRecord):
    """A round's record, with its tensors.

    Attributes:
        before: The global state that the round began with.
        after: The global state that it ended with.
        updates: For each participant, what it returned minus what it was sent, by name, as the
            server received it. What an algorithm sends is there too, as `fedet/KEY/NAME`. Under
            SecAgg+ the server receives no update, so this is empty.
    """

    before: Tensors = field(repr=False, compare=False)
    after: Tensors = field(repr=False, compare=False)
    updates: dict[int, Tensors] = field(repr=False, compare=False)


class Federation:
    """Runs `app` on nodes 0 to `clients` - 1, under the server that `fedet.server_app` builds.

    The app gets Flower's messages, and each node has its own `context.state`, as in a deployment.

    Args:
        app: Any Flower `ClientApp`. A node's `partition-id` is its number.
        program: The program that the server runs.
        clients: The number of nodes.
        **options: Those of `fedet.server_app`, such as `strategy`, `config` and `secagg`. There is
            no limit on the rounds unless `rounds` sets one, and `exact_history` is on.
    """

    def __init__(self, app: App, program: ProgramLike, *, clients: int = 3, **options: Any) -> None:
        if not callable(app):
            raise ConfigError(f"app is {app!r:.80}, but must be a ClientApp. Use fedet.client_app.")
        self._app = app
        self._last = options.get("rounds", math.inf)
        self._faults: dict[tuple[int, int | None], str] = {}
        self._number = 0
        self._updates: dict[int, Tensors] = {}
        self._grid = LocalGrid(whole("clients", clients, 1), self._execute)
        with quiet_flower():
            options.setdefault("exact_history", True)
            server = server_app(program, **options)
            self._run = server.start(self._grid, self._keep_update)
        self._run.release()  # Unlock run_dir now, since a federation is never closed.

    @property
    def history(self) -> tuple[RoundRecord, ...]:
        """A record of each round so far."""
        return tuple(self._run.history)

    def state_dict(self) -> Tensors:
        """A copy of the global state."""
        return self._run.rounds.model.state_dict()

    def context(self, client: int) -> Context:
        """A copy of a node's context, with what it keeps between rounds."""
        return self._grid.context(client)

    def fail(self, client: int, fault: str, *, round: int | None = None) -> None:
        """Make `client` fail in `round`, or in every round.

        | Fault | The client |
        |---|---|
        | `"offline"` | gets no message at all |
        | `"drop"` | vanishes when asked to train; under SecAgg+, after it has shared its keys |
        | `"crash"` | raises when asked to train |
        | `"late"` | trains and keeps its state, but its reply misses the round |
        | `"nan"` | returns a NaN |
        | `"wrong-shape"` | returns a tensor of the wrong shape |
        | `"no-data"` | returns what it was sent, and a count of 0 |
        """
        if fault not in FAULTS:
            raise ConfigError(f"The fault {fault!r} is not one of {', '.join(FAULTS)}.")
        whole("client", client, 0, self._grid.population - 1)
        if round is not None:
            whole("round", round, len(self._run.history) + 1)
        self._faults[client, round] = fault

    def run_round(self) -> Round:
        """Run the next round. One in which every client fails is not an error here."""
        before, self._updates = self.state_dict(), {}
        self._number = len(self._run.history) + 1
        if self._number > self._last:
            raise FedetError(f"The run ended with round {self._last}, by rounds= or on_round=.")
        with quiet_flower():
            record = self._run.step()
        if record is None:
            raise FedetError(f"Round {self._number} would spend more than max_epsilon.")
        updates = {
            client: {name: a.reshape(before.get(name, a).shape) for name, a in changes.items()}
            for client, changes in self._updates.items()
        }
        result = Round(**vars(record), before=before, after=self.state_dict(), updates=updates)
        if self._run.report(result):
            self._last = self._number
        return result

    def _keep_update(self, request: Request, reply: Reply) -> None:
        before = request.before
        self._updates[reply.client] = {name: a - before[name] for name, a in reply.arrays.items()}

    def _execute(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        for job in jobs:
            fault = self._fault(job)
            if fault is None:
                yield run_job(self._app, job)
            elif fault == "late":
                yield run_job(self._app, job)._replace(reply=LOST)
            elif fault in ("offline", "drop"):
                yield Outcome(job.node, LOST, job.state)
            elif isinstance(self._app, FedetClientApp):
                # Inside the app, so that the fault comes before masking and compression.
                yield run_job(self._app.with_mod(FaultMod(fault)), job)
            else:
                yield run_job(functools.partial(FaultMod(fault), call_next=self._app), job)

    def _fault(self, job: Job) -> str | None:
        fault = self._faults.get((job.node, self._number)) or self._faults.get((job.node, None))
        if fault in (None, "offline"):
            return fault
        return fault if isinstance(job.request, Request) and job.request.trains else None
