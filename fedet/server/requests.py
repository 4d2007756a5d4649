"""The requests of a round: the strategy's own, with what the run adds to each."""

import contextlib
import random
from collections.abc import Iterator, Sequence

from flwr.app import Message

from fedet.aliases import Config, Stage
from fedet.server import privacy
from fedet.server.algorithm import ServerHalf
from fedet.server.flower import strategies
from fedet.server.flower.drivers import Driver
from fedet.server.model import GlobalModel
from fedet.server.plan import Plan
from fedet.server.warnings import Warnings
from fedet.wire import columns, messages, rows
from fedet.wire.algorithm import AlgorithmSpec
from fedet.wire.config import COMPRESSION_KEY, derive_seed, merged
from fedet.wire.delivery import ProgramSender


class Requests:
    """Builds the requests of one run.

    Attributes:
        program: Names the program in each request, and attaches it for a client that lacks it.
        columns: The order in which clients must read their tables, once one is known.
    """

    def __init__(
        self, plan: Plan, driver: Driver, model: GlobalModel, half: ServerHalf, warnings: Warnings
    ) -> None:
        self._plan, self._driver, self._model = plan, driver, model
        self._half, self._warnings = half, warnings
        self.program = ProgramSender(plan.program.source)
        self.columns = plan.columns

    @property
    def algorithm(self) -> AlgorithmSpec | None:
        return self._half.spec

    @property
    def names(self) -> list[str]:
        """Those of the model's arrays, in the order in which they travel."""
        return list(self._model.arrays)

    def sample(self, stage: Stage, number: int) -> list[Message]:
        """Have the strategy choose a stage's clients. The requests are in order of node id."""
        config = self._plan.round_config(number)
        with _seeded_sampling(derive_seed(self._plan.seed, number, stage)):
            requests = self._driver.configure(stage, number, self._model.arrays, config)
        by_node = {request.metadata.dst_node_id: request for request in requests}
        return self.complete([by_node[node] for node in sorted(by_node)], stage, number, config)

    def complete(
        self, requests: Sequence[Message], stage: Stage, number: int, config: Config
    ) -> list[Message]:
        """Add the run's config, beneath the strategy's own keys, and then fedet's keys."""
        plan = self._plan
        defaults = merged({"seed": plan.seed, "server-round": number}, config)
        ours = self.program.config | columns.as_config(self.columns)
        if stage == "train":
            ours |= privacy.request_keys(plan)
            if plan.compression:
                ours[COMPRESSION_KEY] = plan.compression
            elif not (plan.secagg or strategies.dp_wrapper(plan.strategy)):
                ours[rows.KEY] = rows.VERSION
        for content in {id(request.content): request.content for request in requests}.values():
            sent = merged(defaults, messages.read_config(content))
            if stage == "train":
                self._warnings.about_config(config, sent)
            messages.write_config(content, sent | ours)
            self._half.attach_to(content, stage)
        return list(requests)


@contextlib.contextmanager
def _seeded_sampling(seed: int) -> Iterator[None]:
    """Seed the global `random`, from which Flower samples clients, and then put it back."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
