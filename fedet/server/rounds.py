"""What a round does: sample, send, screen, add, step, and then evaluate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedet.aliases import Stage, Tensors
from fedet.data.names import Names
from fedet.errors import ConfigError, NonFiniteError
from fedet.server import evaluation, refusals
from fedet.server.aggregation import Aggregate, Aggregation
from fedet.server.algorithm import ServerHalf
from fedet.server.exchange import Exchange, Tally
from fedet.server.flower.drivers import Driver, LegacyDriver
from fedet.server.flower.strategy_state import check_fresh, restore, snapshot, unsavable
from fedet.server.history import RoundRecord, weighted_means
from fedet.server.model import GlobalModel
from fedet.server.nodes import Channel, Fleet, online_nodes, wait_for_nodes
from fedet.server.notes import notes_on, notes_on_mean
from fedet.server.plan import Plan
from fedet.server.requests import Requests
from fedet.server.rules import NoUpdateError
from fedet.server.screening import Screen
from fedet.server.secagg import SecureSum
from fedet.server.spool import in_order
from fedet.wire.protocol import TRAIN_LOSS, Reply, Request, zeros

OnUpdate = Callable[[Request, Reply], object]


class Rounds:
    """Synchronous rounds, and all that they change: the model, the strategy and the algorithm.

    Args:
        node_timeout: How long the strategy may wait for nodes.
        on_update: Is shown each usable update that is not masked, before it is aggregated.
    """

    def __init__(
        self, plan: Plan, fleet: Fleet, node_timeout: float, on_update: OnUpdate | None = None
    ) -> None:
        self.plan, self.fleet, self.on_update = plan, fleet, on_update
        driver = LegacyDriver if plan.strategy.is_legacy else Driver
        self.driver = driver(plan.strategy, fleet.grid, node_timeout, plan.options.timeout)
        theirs, initial = self.driver.initial(), plan.options.initial
        if theirs is not None and initial is not None:
            raise ConfigError("Both initial= and the strategy give initial weights. Keep one.")
        self.model = GlobalModel(plan.program, plan.schema, initial if theirs is None else theirs)
        algorithm, self.screen = plan.options.algorithm, Screen(plan)
        self.half = None if algorithm is None else ServerHalf(plan, algorithm)
        self.requests = Requests(plan, self.driver, self.half)
        self._node_timeout = node_timeout

    def start(self) -> None:
        """Prepare round 1."""
        check_fresh(self.plan.strategy)
        if self.plan.dp:
            self.plan.dp.choose_noise(self.plan.rounds)
        arrays, online = self.model.arrays, len(online_nodes(self.fleet.grid))
        self.model.arrays = self.model.checked(
            self.half.start(arrays, online) if self.half else arrays
        )
        self.driver.start(self.model.arrays)

    def train(self, number: int) -> RoundRecord:
        """Move the model, or leave it and say why. The record has no scores yet."""
        if (requests := self._draw(number)) is None:
            spent = self.plan.dp.epsilon if self.plan.dp else None
            return RoundRecord(round=number, updated=False, epsilon=spent)
        exchange, carried = self.exchange("train", self.fleet.open()), snapshot(self.plan.strategy)
        total = Aggregation(self.plan, self.driver, number, requests, self._before(requests))
        try:
            self._add_updates(total, exchange, requests)
            aggregate = total.finish(exchange.tally.failures, self.screen)
            self.advance(number, aggregate, total.replies)
        except NoUpdateError as error:
            restore(self.plan.strategy, carried)
            return self.record(number, total.replies, exchange.tally, problem=str(error))
        exchange.tally.notes += notes_on_mean(self.plan, number, total.replies, len(requests))
        return self.record(number, total.replies, exchange.tally, aggregate.metrics)

    def evaluate(self, record: RoundRecord, participants: Sequence[int]) -> RoundRecord:
        """`record` with the scores of the model. The server's win over the clients'."""
        plan, arrays = self.plan, self.model.arrays
        if plan.options.evaluate_clients:
            requests = self.requests.sample("evaluate", record.round, arrays)
            is_masked = bool(plan.options.secagg) and self.screen.has_strong_masks
            record = evaluation.with_scores_of_clients(
                record, plan, self.driver, requests, self._ask_for_scores, is_masked
            )
        if participants and (untrained := self.screen.kept_by_all):
            names = ", ".join(sorted(untrained)[:3])
            note = f"Every client keeps {names} personal, so the server has no model to score."
            return replace(record, notes=(*record.notes, *[note] * (plan.options.test is not None)))
        return evaluation.with_scores_of_server(
            record, plan, self.driver, arrays, self.requests.tables.agreed, participants
        )

    def advance(self, number: int, aggregate: Aggregate, replies: Sequence[Reply]) -> None:
        """Make a strategy's result the model, after the algorithm's update. All or nothing."""
        before = self.model.arrays
        try:
            after = self.model.checked(aggregate.arrays)
            if self.half:
                online = len(online_nodes(self.fleet.grid))
                after = self.half.update(number, before, after, aggregate.uploads, replies, online)
                self.driver.follow(after := self.model.checked(after))
        except NonFiniteError as error:
            raise NoUpdateError(f"the strategy's result was refused. {error}") from error
        self.model.arrays = after

    def exchange(self, stage: Stage, channel: Channel) -> Exchange:
        program, tables = self.requests.program, self.requests.tables
        return Exchange(channel, stage, program, tables, self.plan.options.timeout)

    def record(
        self,
        number: int,
        replies: Sequence[Reply],
        tally: Tally,
        metrics: dict[str, Any] | None = None,
        problem: str | None = None,
    ) -> RoundRecord:
        """The record of a round's training. `problem` says why the model is unchanged, if it is."""
        plan, failures = self.plan, tuple(sorted(tally.failures, key=lambda f: f.client))
        epsilons = {f.client: plan.simulated.epsilon(f.client) for f in failures}
        epsilons |= {reply.client: reply.details.epsilon for reply in replies if reply.details}
        unchanged = [] if problem is None else [f"The model is unchanged: {problem}"]
        return RoundRecord(
            round=number,
            updated=problem is None,
            participants=tuple(reply.client for reply in replies),
            failures=failures,
            num_examples=sum(reply.count for reply in replies),
            train_loss=weighted_means((r.metrics, r.count) for r in replies).get(TRAIN_LOSS),
            strategy_metrics={"train": metrics or {}},
            simulated_seconds=self.fleet.lap(),
            bytes_down=tally.bytes_down,
            bytes_up=tally.bytes_up,
            epsilon=plan.dp.epsilon if plan.dp else None,
            client_epsilons={n: e for n, e in sorted(epsilons.items()) if e is not None},
            notes=(*notes_on(replies, plan.strategy), *unchanged, *tally.notes),
        )

    def state_dict(self) -> dict[str, Any]:
        """All that the next round depends on, but for the model and the nodes."""
        info, dp = self.plan.strategy, self.plan.dp
        return {
            "run": self.requests.run,
            "strategy": snapshot(info),
            "unsaved": unsavable(info),
            "dp": dp and dp.state_dict(),
            "algorithm": self.half and self.half.state_dict(),
            "table_names": self.requests.tables.agreed.to_json(),
            "training": None,
        }

    def load_state_dict(self, arrays: Tensors, state: Mapping[str, Any]) -> None:
        plan, tables = self.plan, self.requests.tables
        self.model.arrays = GlobalModel(plan.program, plan.schema, arrays).arrays
        self.driver.start(self.model.arrays)
        restore(plan.strategy, state["strategy"])
        if plan.dp:
            plan.dp.load_state_dict(state["dp"])
        if self.half and state["algorithm"]:
            self.half.load_state_dict(state["algorithm"])
        self.requests.run = state["run"]
        tables.agreed = Names.from_json(state["table_names"]) | tables.agreed

    def unanswered(self) -> list[int]:
        """The clients that are still training between two rounds."""
        return []

    def require_usable(self, replies: Sequence[Reply]) -> None:
        """Also refuse a key of the config that no client has read, before its round counts."""
        if not replies:
            raise NoUpdateError("no client gave a usable update.")
        if all(reply.details and reply.details.unread for reply in replies):
            refusals.require_read(self.plan, getattr(replies[0].details, "unread", ()))

    def _draw(self, number: int) -> dict[int, Request] | None:
        """The round's requests, once the budget allows them. None if the strategy skips it."""
        dp, secagg = self.plan.dp, self.plan.options.secagg
        if dp and dp.limits:
            dp.require_budget()
            wait_for_nodes(self.fleet.grid, dp.fewest_online, self._node_timeout, dp.may_ask)
        requests = self.requests.sample("train", number, self.model.arrays)
        is_by_chance = dp and dp.sample_rate
        if not requests and not is_by_chance:
            return None
        if dp:
            dp.begin(len(requests), len(online_nodes(self.fleet.grid)))
        if secagg and number == 1 and not is_by_chance:
            secagg.check(len(requests))  # Later, too few may be a passing state of the fleet.
        return requests

    def _before(self, requests: dict[int, Request]) -> Tensors:
        """What the updates are changes from. A draw by chance may have asked nobody."""
        for request in requests.values():
            return request.before
        return self.model.arrays | zeros(self.half.spec.uploads if self.half else {})

    def _add_updates(
        self, total: Aggregation, exchange: Exchange, requests: dict[int, Request]
    ) -> None:
        plan = self.plan
        try:
            for reply in self._gather(exchange, requests):
                if self.on_update is not None and not plan.options.secagg:
                    self.on_update(requests[reply.client], reply)
                total.add(reply)
            self.require_usable(total.replies)
        except NoUpdateError as error:
            if not plan.is_private:
                raise
            # A model that stood still would show, with no noise, that nobody is in it.
            exchange.tally.notes.insert(0, f"The round added only noise: {error}")
        replied, quorum = len(total.replies), plan.quorum_of(len(requests))
        if replied < quorum and not plan.is_private:
            raise NoUpdateError(
                f"{replied} of {len(requests)} clients replied, and the quorum is {quorum}."
            )

    def _gather(
        self, exchange: Exchange, requests: dict[int, Request], of_all: bool = False
    ) -> Iterable[Reply]:
        """The usable replies in order of node id, each as soon as it is its turn."""
        # Under DP, whether one client's update is in time must not depend on the others'.
        enough = 0 if of_all or self.plan.is_private else self.plan.quorum_of(len(requests))
        if not requests:
            raise NoUpdateError("no client was drawn.")
        is_training = exchange.stage == "train"
        if self.plan.options.secagg and (is_training or self.screen.has_strong_masks):
            secure = SecureSum(self.plan, exchange, self.screen, requests, enough)
            return secure.updates() if is_training else secure.replies({}, 1.0, of_all=of_all)
        exchange.ask(requests)
        screen = self.screen.update if is_training else self.screen.reply
        return in_order(exchange.receive(screen, enough), list(requests))

    def _ask_for_scores(
        self, requests: dict[int, Request], of_all: bool
    ) -> tuple[list[Reply], Tally]:
        exchange = self.exchange("evaluate", self.fleet.open())
        try:
            return list(self._gather(exchange, requests, of_all)), exchange.tally
        except NoUpdateError as error:
            exchange.tally.notes += [f"The clients gave no scores: {error}"] * bool(requests)
            return [], exchange.tally
