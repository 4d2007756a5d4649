"""The parts of one run, which its training and its evaluation share."""

from collections.abc import Callable, Mapping
from typing import Any

from fedet.aliases import Stage, Tensors
from fedet.errors import ConfigError
from fedet.server.algorithm import ServerHalf
from fedet.server.exchange import Exchange
from fedet.server.fleet import Fleet, online_nodes, wait_for_nodes
from fedet.server.flower import strategies, strategy_state
from fedet.server.flower.drivers import driver_for
from fedet.server.model import GlobalModel
from fedet.server.plan import Plan
from fedet.server.reply import Update
from fedet.server.requests import Requests
from fedet.server.screening import Screen
from fedet.server.warnings import Warnings

OnUpdate = Callable[[Update], object]


class Run:
    """A plan on a fleet, with all that changes as the rounds go by.

    Attributes:
        on_update: Is shown each usable update that is not masked, before it is aggregated.
    """

    def __init__(self, plan: Plan, fleet: Fleet, on_update: OnUpdate | None = None) -> None:
        self.plan, self.fleet = plan, fleet
        self.on_update = on_update
        # Simulated nodes are all there from the start, so waiting for more would be in vain.
        self._node_timeout = plan.timeout if fleet.population is None else 0
        if fleet.population is not None:
            strategies.check_population(
                plan.strategy, fleet.population, evaluates=plan.evaluate_clients
            )
            if plan.secagg:
                plan.secagg.check(fleet.population)
        self.driver = driver_for(plan.strategy, fleet.grid, self._node_timeout, plan.timeout)
        theirs = self.driver.initial()
        if theirs is not None and plan.initial is not None:
            raise ConfigError("Both initial= and the strategy give initial weights. Keep one.")
        initial = plan.initial if theirs is None else theirs
        self.model = GlobalModel(plan.program, plan.schema, initial)
        strategies.check_arrays(plan.parts.inner, self.model.arrays)
        self.warnings = Warnings(plan)
        self._half = ServerHalf(plan)
        self.requests = Requests(plan, self.driver, self.model, self._half, self.warnings)
        self.screen = Screen(plan, self.requests)

    def wait_for_nodes(self) -> None:
        least = self.plan.secagg.min_clients if self.plan.secagg else 1
        wait_for_nodes(self.fleet.grid, max(self.plan.min_clients, least), self._node_timeout)

    def start(self) -> None:
        """Prepare round 1."""
        strategy_state.check_fresh(self.plan.strategy)
        arrays = self._half.start(self.model.arrays, self._population())
        self.model.arrays = self.model.checked(arrays)
        self.driver.start(self.model.arrays)

    def exchange(self, stage: Stage) -> Exchange:
        return Exchange(self.fleet.open(), stage, self.requests.program, self.plan.timeout)

    def advance(
        self, number: int, aggregate: Tensors, uploads: Tensors, weights: Mapping[int, float]
    ) -> None:
        """Make a strategy's result the model, after the algorithm's update. All or nothing."""
        before, after = self.model.arrays, self.model.checked(aggregate)
        if self.plan.algorithm is not None:
            adjusted = self._half.update(
                number, before, after, uploads, weights, self._population()
            )
            after = self.model.checked(adjusted)
            self.driver.follow(after)
        self.model.arrays = after

    def identity(self) -> dict[str, Any]:
        """What must be the same for another process to carry this run on."""
        plan = self.plan
        return {
            "program digest": plan.program.digest,
            "strategy": "FedBuff" if plan.fedbuff else strategy_state.describe(plan.strategy),
            "algorithm": self._half.describe(),
            "seed": plan.seed,
            "set of personal tensors": sorted(plan.schema.personal),
            "secagg": "on" if plan.secagg else None,
            "number of simulated clients": self.fleet.population,
            **self.fleet.identity,
        }

    def state_dict(self) -> dict[str, Any]:
        """All that the next round depends on, but for the model and the nodes."""
        return {
            "strategy": strategy_state.snapshot(self.plan.strategy),
            "unsaved": strategy_state.unsavable(self.plan.strategy),
            "algorithm": self._half.state_dict(),
            "columns": self.requests.columns,
        }

    def load_state_dict(self, arrays: Tensors, state: Mapping[str, Any]) -> None:
        self.model.arrays = GlobalModel(self.plan.program, self.plan.schema, arrays).arrays
        self.driver.start(self.model.arrays)
        strategy_state.restore(self.plan.strategy, state["strategy"])
        self._half.load_state_dict(state.get("algorithm"))
        self.requests.columns = state.get("columns") or self.requests.columns

    def _population(self) -> int:
        return len(online_nodes(self.fleet.grid))
