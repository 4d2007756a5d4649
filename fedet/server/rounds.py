"""What a round does: sample, send, screen, add, step, and then evaluate."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedet.aliases import Stage, Tensors
from fedet.data.names import Names
from fedet.errors import ConfigError, NonFiniteError
from fedet.server import evaluation, refusals
from fedet.server.aggregation import Aggregate, Aggregation
from fedet.server.algorithm import ServerHalf
from fedet.server.exchange import Exchange, Tally
from fedet.server.fleet import Channel, Fleet, online_nodes, wait_for_nodes
from fedet.server.flower import strategy_state
from fedet.server.flower.drivers import Driver, LegacyDriver
from fedet.server.history import RoundRecord, weighted_means
from fedet.server.mean import in_order
from fedet.server.model import GlobalModel
from fedet.server.notes import note_on_weights, notes_on
from fedet.server.plan import Plan
from fedet.server.pooling import Pooling
from fedet.server.requests import Requests
from fedet.server.rules import NoUpdateError
from fedet.server.screening import Screen
from fedet.server.secagg import SecureSum, largest_product
from fedet.wire.protocol import TRAIN_LOSS, UPLOAD_PREFIX, Reply, Request, zeros

OnUpdate = Callable[[Request, Reply], object]
# Each recount splits a bin up to 4,096 ways, so these reach the single values of a float32.
_MOST_RECOUNTS = 3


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
        self.half, self.screen = ServerHalf(plan), Screen(plan)
        self.requests = Requests(plan, self.driver, self.half)
        self._node_timeout, self._has_strong_masks = node_timeout, True
        self._untrained: set[str] | None = None  # What every client so far has kept personal.

    def start(self) -> None:
        """Prepare round 1."""
        strategy_state.check_fresh(self.plan.strategy)
        if self.plan.dp:
            self.plan.dp.choose_noise(self.plan.rounds)
        arrays = self.half.start(self.model.arrays, len(online_nodes(self.fleet.grid)))
        self.model.arrays = self.model.checked(arrays)
        self.driver.start(self.model.arrays)

    def train(self, number: int) -> RoundRecord:
        """Move the model, or leave it and say why. The record has no scores yet."""
        plan, dp = self.plan, self.plan.dp
        if dp and dp.limits:
            dp.require_budget()
            wait_for_nodes(self.fleet.grid, dp.fewest_online, self._node_timeout, dp.may_ask)
        requests = self.requests.sample("train", number, self.model.arrays)
        if not requests and not (dp and dp.sample_rate):
            return RoundRecord(round=number, updated=False, epsilon=plan.epsilon)
        if dp:
            dp.begin(len(requests), len(online_nodes(self.fleet.grid)))
        exchange = self.exchange("train", self.fleet.open())
        if dp and dp.limits and number == 1:
            kind = "correlated between rounds" if dp.noise.is_correlated else "independent"
            exchange.tally.notes.append(f"The noise of this run is {kind}.")
        total = Aggregation(plan, self.driver, number, requests, self._before(requests))
        try:
            with self._only_noise_if_private(exchange.tally):
                for reply in self._gather(exchange, requests, number):
                    total.add(reply)
                self._require_enough(total.replies, len(requests))
            with self._all_or_nothing():
                aggregate = total.finish(exchange.tally.failures, self.screen)
                self.advance(number, aggregate, total.replies)
        except NoUpdateError as error:
            return self.record(number, total.replies, exchange.tally, problem=str(error))
        exchange.tally.notes += note_on_weights(total.replies, 0 if dp else len(requests))
        return self.record(number, total.replies, exchange.tally, aggregate.metrics)

    def evaluate(self, record: RoundRecord, participants: Sequence[int]) -> RoundRecord:
        """`record` with the scores of the model. The server's win over the clients'."""
        plan, arrays = self.plan, self.model.arrays
        if plan.options.evaluate_clients:
            requests = self.requests.sample("evaluate", record.round, arrays)
            pooling = Pooling(plan.metrics)
            replies, tally = self._scores(requests, record.round, pooling)
            record = evaluation.with_scores_of_clients(
                record,
                plan,
                self.driver,
                requests,
                replies,
                tally,
                pooling,
                self._is_masked("evaluate"),
            )
        if participants and self._untrained:
            names = ", ".join(sorted(self._untrained)[:3])
            note = f"Every client keeps {names} personal, so the server has no model to score."
            return (
                replace(record, notes=(*record.notes, note))
                if plan.options.test is not None
                else record
            )
        return evaluation.with_scores_of_server(
            record, plan, self.driver, arrays, self.requests.tables.agreed, participants
        )

    def advance(self, number: int, aggregate: Aggregate, replies: Sequence[Reply]) -> None:
        """Make a strategy's result the model, after the algorithm's update. All or nothing."""
        before = self.model.arrays
        try:
            after = self.model.checked(aggregate.arrays)
            if self.half.spec is not None:
                online = len(online_nodes(self.fleet.grid))
                after = self.half.update(number, before, after, aggregate.uploads, replies, online)
                self.driver.follow(after := self.model.checked(after))
        except NonFiniteError as error:
            raise NoUpdateError(f"the strategy's result was refused. {error}") from error
        self.model.arrays = after
        for reply in replies if self._untrained != set() else ():
            kept = set((reply.details and reply.details.personal) or ())
            self._untrained = kept.intersection(self._untrained or self.plan.schema.shared)
            if not self._untrained:
                break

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
            epsilon=plan.epsilon,
            client_epsilons={n: e for n, e in sorted(epsilons.items()) if e is not None},
            notes=(*notes_on(replies, plan.strategy), *unchanged, *tally.notes),
        )

    def state_dict(self) -> dict[str, Any]:
        """All that the next round depends on, but for the model and the nodes."""
        info, dp = self.plan.strategy, self.plan.dp
        return {
            "run": self.requests.run,
            "strategy": strategy_state.snapshot(info),
            "unsaved": strategy_state.unsavable(info),
            "dp": dp and dp.state_dict(),
            "algorithm": self.half.state_dict(),
            "table_names": self.requests.tables.agreed.to_json(),
            "training": None,
        }

    def load_state_dict(self, arrays: Tensors, state: Mapping[str, Any]) -> None:
        plan, tables = self.plan, self.requests.tables
        self.model.arrays = GlobalModel(plan.program, plan.schema, arrays).arrays
        self.driver.start(self.model.arrays)
        strategy_state.restore(plan.strategy, state["strategy"])
        if plan.dp:
            plan.dp.load_state_dict(state["dp"])
        self.half.load_state_dict(state["algorithm"])
        self.requests.run = state["run"]
        tables.agreed = Names.from_json(state["table_names"]) | tables.agreed

    def unanswered(self) -> list[int]:
        """The clients that are still training between two rounds."""
        return []

    def require_read(self, replies: Sequence[Reply]) -> None:
        """Refuse a key of the config that no client has read, before its round counts."""
        if replies and all(reply.details and reply.details.unread for reply in replies):
            refusals.require_read(self.plan, getattr(replies[0].details, "unread", ()))

    def _scores(
        self, requests: dict[int, Request], number: int, pooling: Pooling
    ) -> tuple[list[Reply], Tally]:
        """Have the clients evaluate. They count again while a metric's bins are too coarse."""
        exchange, replies = self.exchange("evaluate", self.fleet.open()), []
        tally, asked = exchange.tally, pooling.counting(requests)
        try:
            pooling.take(replies := list(self._gather(exchange, asked, number)))
        except NoUpdateError as error:
            tally.notes += [f"The clients gave no scores: {error}"] * bool(requests)
        requests = {reply.client: requests[reply.client] for reply in replies}
        for _ in range(_MOST_RECOUNTS):
            if not pooling.in_doubt:
                break
            exchange, again = self.exchange("evaluate", self.fleet.open()), []
            with contextlib.suppress(NoUpdateError):
                asked = pooling.counting(requests)
                again = list(self._gather(exchange, asked, number, of_all=True))
            tally.bytes_down += exchange.tally.bytes_down
            tally.bytes_up += exchange.tally.bytes_up
            if len(again) < len(replies):
                pooling.give_up()
                break
            pooling.take(again)
        return replies, tally

    def _before(self, requests: Mapping[int, Request]) -> Tensors:
        first = next(iter(requests.values()), None)
        uploads = zeros(self.half.spec.uploads) if self.half.spec else {}
        return self.model.arrays | uploads if first is None else first.before

    def _is_masked(self, stage: Stage) -> bool:
        return bool(self.plan.options.secagg) and (stage == "train" or self._has_strong_masks)

    def _gather(
        self, exchange: Exchange, requests: dict[int, Request], number: int, of_all: bool = False
    ) -> Iterator[Reply]:
        """The usable replies in order of node id, each as soon as it is its turn."""
        # Under DP, whether one client's update is in time must not depend on the others'.
        enough = 0 if of_all or self.plan.is_private else self.plan.quorum_of(len(requests))
        if not requests:
            raise NoUpdateError("no client was drawn.")
        if self._is_masked(exchange.stage):
            yield from self._gather_masked(exchange, requests, number, enough, of_all)
            return
        screen = self.screen.update if exchange.stage == "train" else self.screen.reply
        exchange.ask(requests)
        for reply in in_order(exchange.receive(screen, enough), list(requests)):
            if self.on_update is not None and reply.arrays:
                self.on_update(requests[reply.client], reply)
            yield reply

    def _gather_masked(
        self,
        exchange: Exchange,
        requests: dict[int, Request],
        number: int,
        enough: int,
        of_all: bool,
    ) -> list[Reply]:
        plan, dp, secagg = self.plan, self.plan.dp, self.plan.options.secagg
        first = next(iter(requests.values()))
        assert secagg is not None
        secure = SecureSum(secagg, exchange, self.screen, requests, enough)
        if exchange.stage == "evaluate":
            return secure.replies({}, 1.0, of_all=of_all)
        if number == 1 and not (dp and dp.sample_rate):
            secagg.check(len(requests))  # Later, too few may be a passing state of the fleet.
        before, clipping = first.before, dp and dp.clipping(first.arrays, plan.schema.statistics)
        try:
            largest = largest_product(secagg, first, clipping.reach(before) if clipping else None)
            replies = secure.replies(before, largest)
        finally:
            self._has_strong_masks = secure.is_strong
            if dp and secure.was_close and (note := dp.expose_draw()):
                exchange.tally.notes.append(note)
        # Counters and frozen entries need not fit SecAgg+'s range, so their sums mean nothing.
        summed = [n for n in before if n in plan.schema.floats or n.startswith(UPLOAD_PREFIX)]
        mean = before | {name: replies[0].arrays[name] for name in summed}
        error = secagg.error_bound(
            np.mean([reply.weight for reply in replies]).item(), len(replies)
        )
        if clipping and not clipping.holds(plan.schema.independent(before), mean, error):
            raise NoUpdateError(
                f"the mean update is beyond the clipping norm of {clipping.norm:g}, so a client "
                "did not clip. Give the clients that are not fedet's Flower's clipping mod."
            )
        for reply in replies:
            reply.arrays = mean
        return replies

    def _require_enough(self, replies: Sequence[Reply], asked: int) -> None:
        self.require_read(replies)
        if not replies:
            raise NoUpdateError("no client gave a usable update.")
        if len(replies) < (quorum := self.plan.quorum_of(asked)) and not self.plan.is_private:
            raise NoUpdateError(
                f"{len(replies)} of {asked} clients replied, and the quorum is {quorum}."
            )

    @contextlib.contextmanager
    def _only_noise_if_private(self, tally: Tally) -> Iterator[None]:
        """A model that stood still would show, with no noise, that nobody is in it."""
        try:
            yield
        except NoUpdateError as error:
            if not self.plan.is_private:
                raise
            tally.notes.insert(0, f"The round added only noise: {error}")

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A round that gives no model leaves the strategy as it was."""
        before = strategy_state.snapshot(self.plan.strategy)
        try:
            yield
        except NoUpdateError:
            strategy_state.restore(self.plan.strategy, before)
            raise
