"""The training of one synchronous round: sample, send, screen, aggregate."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from flwr.app import Message

from fedet.errors import NonFiniteError
from fedet.server import budget, privacy
from fedet.server.aggregation import Aggregate, Aggregator, aggregator_for
from fedet.server.exchange import Exchange
from fedet.server.flower import strategy_state
from fedet.server.history import RoundRecord, weighted_means
from fedet.server.mean import in_order
from fedet.server.notes import notes_on
from fedet.server.reply import Reply
from fedet.server.rules import NoUpdateError
from fedet.server.run import Run
from fedet.server.secure import train_securely
from fedet.wire.messages import COUNT, TRAIN_LOSS


class Training(Protocol):
    """The way in which a run moves its model, a round at a time."""

    def train(self, number: int) -> RoundRecord:
        """Move the model, or leave it and say why. The record has no scores yet."""

    def state_dict(self) -> Any:
        """What the checkpoint must keep for the next round."""

    def load_state_dict(self, state: Any) -> None: ...


def training_record(
    number: int,
    replies: Sequence[Reply],
    exchange: Exchange,
    *,
    metrics: dict[str, Any],
    problem: str | None,
    simulated_seconds: float | None,
    epsilon: float | None = None,
) -> RoundRecord:
    """The record of a round's training. `problem` says why the model is unchanged, if it is."""
    unchanged = [] if problem is None else [f"The model is unchanged: {problem}"]
    return RoundRecord(
        round=number,
        updated=problem is None,
        participants=tuple(reply.client for reply in replies),
        failures=exchange.failures,
        num_examples=sum(reply.metrics[COUNT] for reply in replies),
        train_loss=weighted_means(reply.metrics for reply in replies).get(TRAIN_LOSS),
        strategy_metrics={"train": metrics},
        simulated_seconds=simulated_seconds,
        bytes_down=exchange.bytes_down,
        bytes_up=exchange.bytes_up,
        epsilon=epsilon,
        client_epsilons={
            reply.client: reply.details.epsilon
            for reply in replies
            if reply.details is not None and reply.details.epsilon is not None
        },
        notes=(*notes_on(replies), *unchanged),
    )


class SynchronousTraining:
    """Waits for all the clients that a Flower strategy samples, and has it aggregate them."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def train(self, number: int) -> RoundRecord:
        run = self._run
        requests = run.requests.sample("train", number)
        if not requests and privacy.sample_rate(run.plan) is None:
            return RoundRecord(round=number, updated=False, epsilon=budget.spent(run.plan))
        charge = budget.Charge(run)
        exchange, aggregator = run.exchange("train"), aggregator_for(run, number, requests)
        replies: list[Reply] = []
        metrics, problem, notes = {}, None, []
        try:
            try:
                replies = self._gather(number, requests, exchange, aggregator, charge)
            except NoUpdateError as error:
                if not privacy.denominator(run.plan):
                    raise
                # A model that stood still would show, with no noise, that nobody is in it.
                notes.append(f"The round added only noise: {error}")
            charge.pay()
            with self._all_or_nothing():
                aggregate = aggregator.finish(exchange.failures)
                self._advance(number, aggregate, replies)
            metrics = aggregate.metrics
        except NoUpdateError as error:
            problem = str(error)
        record = training_record(
            number,
            replies,
            exchange,
            metrics=metrics,
            problem=problem,
            simulated_seconds=run.fleet.lap(),
            epsilon=budget.spent(run.plan),
        )
        return replace(record, notes=(*record.notes, *notes, *charge.notes))

    def state_dict(self) -> None:
        """Nothing is under way between two rounds."""

    def load_state_dict(self, state: None) -> None:
        pass

    def _gather(
        self,
        number: int,
        requests: Sequence[Message],
        exchange: Exchange,
        aggregator: Aggregator,
        charge: budget.Charge,
    ) -> list[Reply]:
        """Give the aggregator each usable update as it comes."""
        if not requests:
            raise NoUpdateError("no client was drawn.")
        run, replies = self._run, []
        if run.plan.secagg is not None:
            replies = self._gather_masked(number, requests, exchange, aggregator, charge)
        else:
            exchange.send(requests, fold=aggregator.fold)
            clients = [request.metadata.dst_node_id for request in requests]
            for update in in_order(exchange.receive(run.screen.update), clients):
                if run.on_update is not None:
                    run.on_update(update)
                aggregator.add(update)
                replies.append(update.reply)
        if not replies:
            raise NoUpdateError("no client gave a usable update.")
        run.warnings.about_updates(replies, complete=not exchange.failures)
        return replies

    def _gather_masked(
        self,
        number: int,
        requests: Sequence[Message],
        exchange: Exchange,
        aggregator: Aggregator,
        charge: budget.Charge,
    ) -> list[Reply]:
        run, secagg = self._run, self._run.plan.secagg
        assert secagg is not None
        if number == 1 and privacy.sample_rate(run.plan) is None:
            secagg.check(len(requests))  # Later, too few may be a passing state of the fleet.
        if len(requests) == secagg.min_clients - 1:
            charge.expose_draw()
        if len(requests) < secagg.min_clients:
            raise NoUpdateError(
                f"SecAgg+ needs {secagg.min_clients} clients, and the round has {len(requests)}."
            )
        before = run.screen.starting_point(requests[0])
        replies, mean = train_securely(
            secagg, run, exchange, requests, before, number, charge.expose_draw
        )
        aggregator.add_mean(replies, before, mean)
        return replies

    def _advance(self, number: int, aggregate: Aggregate, replies: Sequence[Reply]) -> None:
        run = self._run
        weights = {reply.client: privacy.weight_of(run.plan, reply) for reply in replies}
        try:
            run.advance(number, aggregate.arrays, aggregate.uploads, weights)
        except NonFiniteError as error:
            raise NoUpdateError(f"the strategy's result was refused. {error}") from error

    def _all_or_nothing(self) -> contextlib.AbstractContextManager[None]:
        return strategy_state.restored_on(NoUpdateError, self._run.plan.strategy)
