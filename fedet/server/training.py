"""The training of one synchronous round: sample, send, screen, aggregate."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

from flwr.app import Message

from fedet.errors import NonFiniteError
from fedet.server import privacy
from fedet.server.aggregation import Aggregate, Aggregator, NoUpdateError, aggregator_for
from fedet.server.exchange import Exchange
from fedet.server.flower import strategy_state
from fedet.server.history import RoundRecord, weighted_means
from fedet.server.mean import in_order
from fedet.server.notes import notes_on
from fedet.server.run import Run
from fedet.server.screening import Reply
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
        notes=(*notes_on(replies), *unchanged),
    )


class SynchronousTraining:
    """Waits for all the clients that a Flower strategy samples, and has it aggregate them."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def train(self, number: int) -> RoundRecord:
        run = self._run
        requests = run.requests.sample("train", number)
        if not requests:
            return RoundRecord(round=number, updated=False, epsilon=privacy.spent(run.plan))
        exchange = run.exchange("train")
        aggregator = aggregator_for(run, number, requests)
        replies: list[Reply] = []
        metrics, problem = {}, None
        try:
            replies = self._gather(number, requests, exchange, aggregator)
            if not replies:
                raise NoUpdateError("no client gave a usable update.")
            run.warnings.about_updates(replies, complete=not exchange.failures)
            with self._all_or_nothing():
                aggregate = aggregator.finish(exchange.failures)
                self._advance(number, aggregate, replies)
            metrics = aggregate.metrics
        except NoUpdateError as error:
            problem = str(error)
        return training_record(
            number,
            replies,
            exchange,
            metrics=metrics,
            problem=problem,
            simulated_seconds=run.fleet.lap(),
            epsilon=privacy.spent(run.plan),
        )

    def state_dict(self) -> None:
        """Nothing is under way between two rounds."""

    def load_state_dict(self, state: None) -> None:
        pass

    def _gather(
        self, number: int, requests: Sequence[Message], exchange: Exchange, aggregator: Aggregator
    ) -> list[Reply]:
        """Give the aggregator each usable update as it comes."""
        run, secagg = self._run, self._run.plan.secagg
        if secagg is not None:
            if number == 1:  # Later, too few clients may be a passing state of the fleet.
                secagg.check(len(requests))
            before, summed = run.requests.starting_point(requests[0]), run.plan.schema.floats
            replies, mean = train_securely(
                secagg, exchange, run.screen, requests, before, summed, number
            )
            aggregator.add_mean(replies, before, mean)
            return replies
        exchange.send(requests)
        clients, replies = [request.metadata.dst_node_id for request in requests], []
        for update in in_order(exchange.receive(run.screen.update), clients):
            run.on_update(update)
            aggregator.add(update)
            replies.append(update.reply)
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
