"""The requests of a round: the strategy's own, with what the run adds to each."""

import contextlib
import random
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import RecordDict

from fedet.aliases import Config, Stage, Tensors
from fedet.data.seeding import derive_seed
from fedet.errors import ConfigError
from fedet.server.algorithm import ServerHalf
from fedet.server.flower.drivers import Driver
from fedet.server.plan import Plan
from fedet.server.tables import TableNames
from fedet.wire import messages, rows
from fedet.wire.arrays import to_record
from fedet.wire.config import RoundConfig, canonical, merged, sendable
from fedet.wire.delivery import ProgramSender
from fedet.wire.protocol import CLIPPING_NORM, Request
from fedet.wire.sums import Counting

# Under SecAgg+ any equal weight would do. A large one keeps the rounding small.
_EQUAL_WEIGHT = 1024


class Requests:
    """Builds the requests of one run.

    Attributes:
        run: Tells this run from others, whose state on a device it must not use.
        program: Names the program in each request, and attaches it for a client that lacks it.
        last_config: The round config of the last request to train, with the strategy's keys.
    """

    def __init__(self, plan: Plan, driver: Driver, half: ServerHalf) -> None:
        self._plan, self._driver, self._half = plan, driver, half
        self.run = secrets.token_hex(8)
        self.program = ProgramSender(plan.program.source)
        self.tables = TableNames(plan.table_names)
        self.last_config: dict[str, Any] = {}

    def sample(self, stage: Stage, number: int, model: Tensors) -> dict[int, Request]:
        """Have the strategy choose a stage's clients. Their requests are in order of node id."""
        config = self._plan.round_config(number)
        with _seeded_sampling(derive_seed(self._plan.options.seed, number, stage)):
            asked = self._driver.configure(stage, number, model, config)
        made: dict[tuple[str, int], Request] = {}
        for _, kind, content in asked:
            if (kind, id(content)) not in made:
                made[kind, id(content)] = self.complete(content, stage, number, list(model), kind)
        by_node = {node: made[kind, id(content)] for node, kind, content in asked}
        return dict(sorted(by_node.items()))

    def complete(
        self, content: RecordDict, stage: Stage, number: int, names: list[str], kind: str
    ) -> Request:
        """Add the run's config, beneath the strategy's own keys, and then fedet's keys."""
        plan, theirs = self._plan, messages.read_config(content)
        arrays, ours = messages.read_arrays(content, names), plan.round_config(number)
        config = merged(merged(sendable({"seed": plan.options.seed}), ours), theirs)
        terms: dict[str, Any] = {"run": self.run, "algorithm": self._half.spec}
        terms["personal"] = plan.personal or None
        if self.tables.agreed != plan.program.manifest.names:
            terms["columns"] = self.tables.agreed.to_json()
        if stage == "train":
            self._check(ours, config)
            shown = ours.keys() | (theirs.keys() - {"server-round"})
            self.last_config = {key: value for key, value in config.items() if key in shown}
            terms |= self._training_terms(arrays, config)
        request = Request(
            stage=stage,
            arrays=arrays,
            config=merged({"server-round": number}, config),
            terms=self.program.terms.model_copy(update=terms),
            received=self._half.sent(stage),
            kind=kind,
        )
        request.content = messages.with_config(
            content, {**request.config, **request.terms.as_config()}
        )
        if request.received:
            request.content[messages.RECEIVED] = to_record(request.received)
        return request

    def counting(
        self, requests: Mapping[int, Request], asked: dict[str, Counting]
    ) -> dict[int, Request]:
        """The same requests, for the pooled metrics that are `asked`."""
        made = {id(request): request for request in requests.values()}
        for key, request in made.items() if asked else ():
            terms = request.terms.model_copy(update={"metrics": dict(asked)})
            content = messages.with_config(request.content, {**request.config, **terms.as_config()})
            made[key] = replace(request, terms=terms, content=content)
        return {node: made[id(request)] for node, request in requests.items()}

    def _training_terms(self, arrays: Tensors, config: dict[str, Any]) -> dict[str, Any]:
        """How the clients must weigh, clip and shorten their updates."""
        plan, dp, secagg = self._plan, self._plan.dp, self._plan.options.secagg
        terms: dict[str, Any] = {"rounds": plan.rounds, "compression": plan.options.compression}
        if not (plan.compression or secagg or dp):
            terms["rows"] = rows.VERSION
        if secagg and plan.weighs_equally:
            terms["weight"] = min(_EQUAL_WEIGHT, secagg.max_examples)
        if dp and (secagg or dp.clips_on_clients):
            config[CLIPPING_NORM] = float(dp.clipping_norm)
            terms["statistics_gain"] = dp.clipping(arrays, plan.schema.statistics).gain
        return terms

    def _check(self, ours: Config, sent: Config) -> None:
        """A stock strategy may replace a key of the config, and perhaps by a mere default."""
        settings = RoundConfig.parse(sent)
        if sent.keys() - ours.keys() - {"seed", "server-round"}:
            settings.require_effect()
        theirs = {canonical(key): value for key, value in sent.items()}
        for key, value in ours.items():
            own, name = theirs.get(canonical(key), value), canonical(key)
            is_meant = not self._plan.strategy.is_stock and name != "proximal-mu"
            if own != value and str(own) != str(value) and not is_meant and name != "server-round":
                raise ConfigError(
                    f"The config has {key}={value!r}, but the strategy sends {own!r}. Set it in "
                    "one place."
                )


@contextlib.contextmanager
def _seeded_sampling(seed: int) -> Iterator[None]:
    """Seed the global `random`, from which Flower samples clients, and then put it back."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
