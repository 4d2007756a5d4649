"""Runs that work, but probably not as their author meant. Each is worth one warning."""

import math
import warnings
from collections.abc import Iterator, Sequence

from fedet.aliases import Config, Stage, Tensors
from fedet.errors import FedetWarning
from fedet.privacy.dp import distance
from fedet.server import failing, privacy
from fedet.server.flower import strategies
from fedet.server.flower.parts import MEANS
from fedet.server.history import RoundRecord, summarize
from fedet.server.plan import Plan
from fedet.server.reply import Reply
from fedet.wire import messages
from fedet.wire.arrays import listing
from fedet.wire.config import RoundConfig, canonical
from fedet.wire.details import PROTOCOL
from fedet.wire.messages import COUNT

_STAGES: tuple[Stage, ...] = ("train", "evaluate")


def about_plan(plan: Plan) -> Iterator[str]:
    strategy, schema = plan.strategy, plan.schema
    if plan.test is not None and schema.personal:
        yield (
            "test= is scored with the personal tensors untrained, since the server never sees "
            "them. Evaluate on the clients to score the personalised models."
        )
    if plan.metrics and plan.test is None and not plan.evaluate_clients:
        yield "metrics= is ignored, because there is no test data to score."
    optimizer = strategies.optimizer(strategy)
    shared = [name for name in schema.buffers if name in schema.shared]
    if optimizer and shared and not plan.parts.rule:
        yield (
            f"{type(plan.parts.inner).__name__} has its own aggregation, so fedet cannot keep its "
            f"optimiser off the running statistics ({listing(shared)}), which it may ruin. "
            "Average them there, or make them personal."
        )
    wrapper = strategies.dp_wrapper(strategy)
    inner = None if plan.parts.rule in MEANS else strategies.beyond_the_mean(wrapper)
    if wrapper and wrapper.noise_multiplier and inner:
        yield (
            f"The DP wrapper's noise is sized for a plain mean, and one client can move the result "
            f"of {type(inner).__name__} further than that. The run is less private than "
            "noise_multiplier suggests. Wrap FedAvg, as fedet.central_dp does."
        )
    if (chance := _chance_to_tip_secagg(plan)) > 0.01:
        yield (
            f"With a chance of {chance:.0%}, some round draws so few clients that SecAgg+ is "
            "within one of its threshold. Such a round gets no credit for sampling, so ε grows "
            "faster, and a budget ends the run early. Raise sample_rate, or add clients."
        )


def _chance_to_tip_secagg(plan: Plan) -> float:
    """The chance that some round draws just enough clients for SecAgg+, or one too few."""
    if plan.secagg is None or (rate := privacy.sample_rate(plan) or 1) == 1:
        return 0
    clients, least = plan.parts.wrapper.accountant.config.population_size, plan.secagg.min_clients
    logs = (
        math.log(math.comb(clients, n)) + n * math.log(rate) + (clients - n) * math.log1p(-rate)
        for n in (least - 1, least)
        if n <= clients
    )
    return 1 - (1 - sum(map(math.exp, logs))) ** plan.rounds


class Warnings:
    """Warns of what only the rounds show, once for each topic in a run."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._given: set[str] = set()

    def about_config(self, asked: Config, sent: Config) -> None:
        """Typos, and the keys that a stock strategy replaced, perhaps by a mere default."""
        self._about_unread(RoundConfig.parse(sent), read_elsewhere=True)
        if not strategies.all_stock(self._plan.strategy):
            return
        theirs = {canonical(key): value for key, value in sent.items()}
        for key, value in asked.items():
            if (own := theirs.get(canonical(key), value)) != value and str(own) != str(value):
                self._once(
                    f"replaced {key}",
                    f"The config's {key}={value!r} is ignored, because the strategy sends "
                    f"{own!r}. Set it on the strategy.",
                )

    def about_updates(self, replies: Sequence[Reply], *, complete: bool) -> None:
        self._about_clients(replies)
        plan, key = self._plan, strategies.weight_key(self._plan.strategy)
        lacking = [reply.client for reply in replies if reply.weight is None]
        if canonical(key) != COUNT and (lacking or plan.secagg):
            cause = "SecAgg+ cannot use it" if plan.secagg else f"client {lacking[0]} reports none"
            self._once(
                "the weight key",
                f"The strategy has weighted_by_key={key!r}, but {cause}. The number of examples "
                "stands in for it.",
            )
        wrapper = strategies.dp_wrapper(plan.strategy)
        if wrapper and wrapper.noise_multiplier and complete and not privacy.denominator(plan):
            weights = [privacy.weight_of(plan, reply) for reply in replies]
            sized_for, share = wrapper.num_sampled_clients, max(weights) / sum(weights)
            if share * sized_for > 1 + 1e-9:
                self._once(
                    "the noise",
                    f"The DP wrapper's noise is sized for {sized_for} clients of equal weight, but "
                    f"one of this round's {len(weights)} has {share:.0%} of the weight. For that "
                    f"client the noise is {share * sized_for:.3g} times too small. Use "
                    "fedet.central_dp, which weighs all alike and samples as many as it should.",
                )

    def about_weak_masks(self, client: int) -> None:
        self._once(
            "weak masks",
            f"Client {client} cannot make fedet's strong masks, so each round that it is in has "
            "Flower's. Those come from a 32-bit seed, which a server can search, and take twice "
            "the bytes. Run a current fedet.client_app on every client.",
        )

    def about_population(self, nodes: int) -> None:
        if privacy.sample_rate(self._plan) is None:
            return
        declared = self._plan.parts.wrapper.accountant.config.population_size
        if not 0.5 <= nodes / declared <= 2:
            self._once(
                "the population",
                f"central_dp has clients={declared}, but {nodes} are online, so each round moves "
                f"the model by about {nodes / declared:.2g} times the mean update. ε still holds.",
            )

    def about_clipped_mean(self, before: Tensors, mean: Tensors) -> None:
        """Running statistics have the scale of the raw data, and share the parameters' norm."""
        schema, norm = self._plan.schema, self._plan.parts.wrapper.clipping_norm
        statistics = {name: before[name] for name in schema.buffers if name in schema.shared}
        if not statistics or (measured := distance(statistics, mean)) < norm / 20:
            return
        trained = distance({name: before[name] for name in schema.weights}, mean)
        if (share := measured**2 / (measured**2 + trained**2)) > 0.99:
            self._once(
                "clipped statistics",
                f"The running statistics take {share:.0%} of the clipped updates "
                f"({listing(statistics)}), so clipping holds back both them and the parameters. "
                "Standardise the data, use GroupNorm, or make those layers personal.",
            )

    def about_scores(self, replies: Sequence[Reply]) -> None:
        for name in replies[0].undefined:
            if all(name in reply.undefined for reply in replies):
                why = replies[0].why_undefined(name)
                text = f"The metric {name!r:.80} is undefined on every client. {why}"
                self._once(f"undefined {name}", text.rstrip())

    def about_round(self, record: RoundRecord) -> None:
        for stage in _STAGES:
            if failing.all_failed(record, stage):
                reasons = summarize(f for f in record.failures if f.stage == stage)
                text = f"No client could {stage} in round {record.round}:"
                self._once(f"cannot {stage}", "\n  ".join([text, *reasons]))

    def _about_clients(self, replies: Sequence[Reply]) -> None:
        ours = [(reply, reply.details) for reply in replies if reply.details is not None]
        for reply, details in ours:
            if extra := sorted(set(details.personal) - self._plan.schema.personal):
                self._once(
                    "personal tensors",
                    f"Client {reply.client} keeps {listing(extra)} personal, so the server "
                    "averages its own values back, untrained. Give the server the same "
                    "personal= patterns.",
                )
        if old := next((reply for reply, details in ours if details.protocol < PROTOCOL), None):
            for key in sorted(_settings(old).newer_keys):
                self._once(
                    f"too new {key}",
                    f"Client {old.client} runs an older fedet, which ignores the config key "
                    f"{key!r}. Upgrade it, or it trains otherwise than the config says.",
                )
        if len(ours) == len(replies) and all(details.unread for _, details in ours):
            self._about_unread(_settings(replies[0]), read_elsewhere=self._plan.has_own_code)

    def _about_unread(self, settings: RoundConfig, *, read_elsewhere: bool) -> None:
        for key, text in settings.unread(read_elsewhere).items():
            self._once(f"unread {key}", text)

    def _once(self, topic: str, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(text, FedetWarning, stacklevel=3)


def _settings(reply: Reply) -> RoundConfig:
    return RoundConfig.parse(messages.read_config(reply.request.content))
