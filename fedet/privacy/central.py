"""Client-level DP: the strategies that `central_dp` builds, and their accountant."""

import copy
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr import serverapp
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import GaussianPrivacyEvent, Grid, PrivacyConfig, PrivacySpent
from flwr.serverapp import strategy as stock

from fedet import accounting
from fedet.accounting import Ledger, Release
from fedet.checks import flag, real, require_positive, whole
from fedet.errors import ConfigError
from fedet.wire.flower import differential_privacy

_AVERAGING = (
    *(stock.FedAvg, stock.FedProx, stock.FedAvgM),
    *(stock.FedAdam, stock.FedYogi, stock.FedAdagrad),
)
# In a sample of fixed size, a client that leaves is replaced, which moves the sum by two norms.
REPLACED = 2


def central_dp(
    *,
    clients: int,
    clipping_norm: float,
    noise_multiplier: float | None = None,
    target_epsilon: float | None = None,
    rounds: int | None = None,
    sample_rate: float | None = None,
    clients_per_round: int | None = None,
    delta: float = 1e-5,
    max_epsilon: float | None = None,
    strategy: stock.FedAvg | None = None,
    target_clipped_quantile: float | None = None,
    clip_on_clients: bool = False,
) -> stock.Strategy:
    """A strategy that hides each client in a clipped and noised mean, and reports the ε spent.

    Args:
        clients: The size of the population.
        clipping_norm: The largest L2 norm that one update may have.
        noise_multiplier: The noise on the sum of updates, in units of `clipping_norm`.
        target_epsilon: Instead of that, the ε that `rounds` rounds may spend. No run spends more.
        rounds: The number of rounds that share `target_epsilon`.
        sample_rate: Each client's chance to be in a round. The draw is secret, which lowers ε.
        clients_per_round: Instead of that, a sample of fixed size, which raises ε. With neither,
            each round has all the clients.
        delta: The δ at which ε is reported.
        max_epsilon: The run ends before the round that would spend more than this.
        strategy: FedAvg, FedProx or a server optimiser, from `flwr.serverapp.strategy`. It gets
            the noised mean, and so costs no ε.
        target_clipped_quantile: Adapt the norm, so that this share of the updates is clipped.
        clip_on_clients: Have the clients clip too. Under SecAgg+ they always do.

    Example:
        >>> strategy = fedet.central_dp(
        ...     clients=1000, sample_rate=0.1, clipping_norm=1.0, target_epsilon=4.0, rounds=100
        ... )
        >>> round(strategy.noise_multiplier, 1)
        1.4
    """
    clients = whole("clients", clients, 1)
    require_positive("clipping_norm", clipping_norm)
    require_positive("delta", delta, below=1)
    clip_on_clients = flag("clip_on_clients", clip_on_clients)
    sampled = _sample_size(clients, sample_rate, clients_per_round)
    rate = None if sample_rate is None else float(sample_rate)
    limits = {"max_epsilon": max_epsilon, "target_epsilon": target_epsilon}
    for name, limit in limits.items():
        if limit is not None:
            require_positive(name, limit)
    config = PrivacyConfig(
        target_delta=float(delta),
        population_size=clients,
        neighboring_relation=serverapp.NeighboringRelation.ADD_OR_REMOVE_ONE,
        sampling_method=serverapp.SamplingMethod["NO_AMPLIFICATION" if rate is None else "POISSON"],
        max_epsilon=min((float(e) for e in limits.values() if e is not None), default=None),
    )
    accountant = ClientAccountant(config, rate)
    if noise_multiplier is not None and target_epsilon is None and rounds is None:
        require_positive("noise_multiplier", noise_multiplier)
        noise = float(noise_multiplier)
    elif noise_multiplier is None and target_epsilon is not None and rounds is not None:
        count = whole("rounds", rounds, 1)
        noise = accounting.noise_for(target_epsilon, delta, sample_rate=rate or 1.0, count=count)
        noise *= REPLACED if rate is None and sampled < clients else 1
    else:
        raise ConfigError("Give central_dp either noise_multiplier, or target_epsilon with rounds.")
    inner = _sampling(strategy, sampled if rate is None else 1)
    settings: Any = (inner, noise, float(clipping_norm), sampled)
    extended: Any = (*settings, accountant, clip_on_clients)
    if target_clipped_quantile is not None:
        quantile = real("target_clipped_quantile", target_clipped_quantile, 1)
        return AdaptiveCentralDP(quantile, *extended)
    if rate is not None or strategy is not None:
        return CentralDP(*extended)
    if clip_on_clients:
        return stock.DifferentialPrivacyClientSideFixedClipping(*settings, accountant=accountant)
    return stock.DifferentialPrivacyServerSideFixedClipping(*settings, accountant=accountant)


def _sample_size(clients: int, sample_rate: Any, clients_per_round: Any) -> float:
    """The number of clients in a round, or its expectation."""
    if sample_rate is None:
        size = clients if clients_per_round is None else clients_per_round
        return whole("clients_per_round", size, 1, clients)
    if clients_per_round is not None:
        raise ConfigError("Give central_dp either sample_rate or clients_per_round, not both.")
    require_positive("sample_rate", sample_rate)
    return clients * real("sample_rate", sample_rate, 1)


def _sampling(strategy: Any, size: float) -> stock.FedAvg:
    """A copy of `strategy` that samples `size` clients."""
    strategy = stock.FedAvg(min_evaluate_nodes=1) if strategy is None else strategy
    if type(strategy) not in _AVERAGING:
        raise ConfigError(
            f"central_dp's strategy is {strategy!r:.80}, but ε holds only for a mean. Use one of "
            f"flwr.serverapp.strategy's {', '.join(cls.__name__ for cls in _AVERAGING)}."
        )
    if strategy.fraction_train != 1:
        raise ConfigError("central_dp samples the clients. Set sample_rate, not fraction_train.")
    inner: stock.FedAvg = copy.copy(strategy)
    # FedAvg samples the larger of its fraction and its minimum, and takes 0 to mean "never".
    inner.fraction_train = math.ulp(0)
    inner.min_train_nodes = inner.min_available_nodes = int(size)
    return inner


class CentralDP(stock.Strategy):
    """Like Flower's DP wrappers, with more settings. `server_app` does the clipping and noise."""

    def __init__(
        self,
        strategy: stock.FedAvg,
        noise_multiplier: float,
        clipping_norm: float,
        num_sampled_clients: float,
        accountant: "ClientAccountant",
        clip_on_clients: bool,
    ) -> None:
        self.strategy, self.accountant = strategy, accountant
        self.noise_multiplier, self.clipping_norm = noise_multiplier, clipping_norm
        self.num_sampled_clients, self.sample_rate = num_sampled_clients, accountant.sample_rate
        self.clip_on_clients = clip_on_clients

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.clip_on_clients:
            config[differential_privacy.KEY_CLIPPING_NORM] = self.clipping_norm
        requests = list(self.strategy.configure_train(server_round, arrays, config, grid))
        if self.sample_rate is None:
            return requests
        nodes = _drawn(list(grid.get_node_ids()), self.sample_rate)
        return [Message(requests[0].content, node, "train") for node in nodes]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        raise ConfigError(
            "With sample_rate, strategy or target_clipped_quantile, central_dp must be the "
            "strategy of fedet.server_app or fedet.simulate."
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def privacy_spent(self) -> PrivacySpent:
        return self.accountant.get_privacy_spent()

    def summary(self) -> None:
        self.strategy.summary()


class AdaptiveCentralDP(CentralDP):
    """Shares the noise between the sum and the count of clipped updates (Andrew et al., 2021)."""

    clip_norm_lr = 0.2

    def __init__(self, target_clipped_quantile: float, *settings: Any) -> None:
        super().__init__(*settings)
        self.target_clipped_quantile = target_clipped_quantile
        # The paper's choice, but never so little that the sum's noise grows by more than 16%.
        self.clipped_count_stddev = max(self.num_sampled_clients / 20, self.noise_multiplier)
        left = self.noise_multiplier**-2 - (2 * self.clipped_count_stddev) ** -2
        self.noise_multiplier = left**-0.5


def _drawn(nodes: list[int], rate: float) -> list[int]:
    """Each of `nodes` with a chance of `rate`, by the operating system's randomness."""
    uniform = (np.frombuffer(os.urandom(8 * len(nodes)), np.uint64) >> 11) / 2**53
    return [nodes[index] for index in np.flatnonzero(uniform < rate)]


class ExposedDraw(GaussianPrivacyEvent):
    """A round whose model can show whether a client was drawn."""


class ClientAccountant:
    """Flower's `PrivacyAccountant`, on a `Ledger` of rounds."""

    def __init__(self, config: PrivacyConfig, sample_rate: float | None) -> None:
        self.config, self.sample_rate = config, sample_rate
        self._ledger = Ledger()

    @property
    def num_releases(self) -> int:
        return len(self._ledger)

    def compose(self, event: GaussianPrivacyEvent, count: int = 1) -> None:
        self._ledger = self._ledger.plus(self._release(event), count)

    def get_epsilon(self, delta: float) -> float:
        return self._ledger.epsilon(delta)

    def get_delta(self, epsilon: float) -> float:
        return self._ledger.delta(epsilon)

    def get_privacy_spent(self, delta: float | None = None) -> PrivacySpent:
        delta = self.config.target_delta if delta is None else delta
        return PrivacySpent(self.get_epsilon(delta), delta, self.num_releases, "pld")

    def would_exceed(
        self, event: GaussianPrivacyEvent, max_epsilon: float | None = None, count: int = 1
    ) -> bool:
        spent = self._ledger.plus(self._release(event), count).epsilon(self.config.target_delta)
        return spent > (max_epsilon or self.config.max_epsilon or math.inf)

    def state_dict(self) -> dict[str, Any]:
        return self._ledger.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also takes the state of Flower's `RdpAccountant`, whose rounds it counts afresh."""
        if "compositions" not in state:
            self._ledger = Ledger.from_state_dict(state)
            return
        self._ledger = Ledger()
        for entry in state["compositions"]:
            self.compose(GaussianPrivacyEvent(**entry["event"]), entry["count"])

    def _release(self, event: GaussianPrivacyEvent) -> Release:
        if isinstance(event, ExposedDraw):
            return Release(event.noise_multiplier)
        if self.sample_rate is not None:
            return Release(event.noise_multiplier, self.sample_rate)
        is_sample = event.sample_size < event.population_size
        return Release(event.noise_multiplier / (REPLACED if is_sample else 1))
