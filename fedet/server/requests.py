"""The requests of a round: the strategy's own, with what the run adds to each."""

import contextlib
import random
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedet.aliases import Config, Stage, Tensors
from fedet.data.seeding import derive_seed
from fedet.errors import ConfigError
from fedet.server.algorithm import ServerHalf
from fedet.server.detour import ProgramSender
from fedet.server.flower.drivers import Driver
from fedet.server.plan import Plan
from fedet.server.tables import TableNames
from fedet.wire import rows
from fedet.wire.config import canonical, merged, sendable
from fedet.wire.protocol import CLIPPING_NORM, Request

# Under SecAgg+ any equal weight would do. A large one keeps the rounding small.
_EQUAL_WEIGHT = 1024


class Requests:
    """Builds the requests of one run.

    Attributes:
        run: Tells this run from others, whose state on a device it must not use.
        program: Names the program in each request, and attaches it for a client that lacks it.
        last_config: The round config of the last request to train, with the strategy's keys.
    """

    def __init__(self, plan: Plan, driver: Driver, half: ServerHalf | None) -> None:
        self._plan, self._driver, self._half = plan, driver, half
        self.run = secrets.token_hex(8)
        self.program = ProgramSender(plan.program.source)
        self.tables = TableNames(plan.table_names)
        self.last_config: dict[str, Any] = {}
        self._seed = sendable({"seed": plan.options.seed})

    def sample(self, stage: Stage, number: int, model: Tensors) -> dict[int, Request]:
        """Have the strategy choose a stage's clients. Their requests are in order of node id."""
        config = self._plan.round_config(number)
        with _seeded_sampling(derive_seed(self._plan.options.seed, number, stage)):
            asked = self._driver.configure(stage, number, model, config)
        made = {
            request: self.complete(request, number) for request in dict.fromkeys(asked.values())
        }
        requests = {node: made[asked[node]] for node in sorted(asked)}
        if self._half and stage == "train":
            for node in requests.keys() & self._half.missed.keys():
                requests[node] = requests[node].with_terms(missed=self._half.missed[node])
            self._half.expect(number, requests)
        return requests

    def complete(self, request: Request, number: int) -> Request:
        """Add the run's config, beneath the strategy's own keys, and then fedet's terms."""
        plan, half = self._plan, self._half
        theirs, ours = request.config, plan.round_config(number)
        config = merged(merged(self._seed, ours), theirs)
        terms: dict[str, Any] = {"run": self.run, "algorithm": half and half.spec}
        terms["personal"] = plan.personal or None
        if self.tables.agreed != plan.program.manifest.names:
            terms["columns"] = self.tables.agreed.to_json()
        if request.stage == "train":
            shown = ours.keys() | (theirs.keys() - {"server-round"})
            self.last_config = {key: value for key, value in config.items() if key in shown}
            terms |= self._training_terms(request.arrays)
            if plan.dp and plan.clips_on_clients:
                config[CLIPPING_NORM] = float(plan.dp.clipping_norm)
        request = replace(
            request,
            config=merged({"server-round": number}, config),
            terms=self.program.terms.model_copy(update=terms),
            received=half.sent(request.stage) if half else {},
            envelope=request.envelope._replace(group=str(number), metadata=None),
        )
        if request.stage == "train":
            self._check(ours, request)
        return request

    def _training_terms(self, arrays: Tensors) -> dict[str, Any]:
        """How the clients must weigh, clip and shorten their updates."""
        plan, dp, secagg = self._plan, self._plan.dp, self._plan.options.secagg
        terms: dict[str, Any] = {"rounds": plan.rounds, "compression": plan.options.compression}
        is_large = self._half or any(a.size >= rows.FEWEST_VALUES for a in arrays.values())
        if is_large and not (plan.compression or secagg or dp):
            terms["rows"] = rows.VERSION
        if secagg and plan.weighs_equally:
            terms["weight"] = min(_EQUAL_WEIGHT, secagg.max_examples)
        if dp and plan.clips_on_clients:
            terms["statistics_gain"] = dp.clipping(arrays, plan.schema.statistics).gain
        return terms

    def _check(self, ours: Config, request: Request) -> None:
        """A stock strategy may replace a key of the config, and perhaps by a mere default."""
        settings, sent = request.settings, request.config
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
