"""`central_dp` and Flower's DP wrappers, each as a `CentralDP` policy."""

import copy
import math
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import GaussianPrivacyEvent, Grid, PrivacySpent
from flwr.serverapp import strategy as stock
from flwr.serverapp.exception import PrivacyBudgetExhausted

from fedet import accounting
from fedet.aliases import Tensors
from fedet.checks import flag, real, require_positive, whole
from fedet.errors import ConfigError, FedetError
from fedet.privacy.central import REPLACED, Adaptation, BudgetSpentError, CentralDP
from fedet.privacy.participation import Noise, Participation
from fedet.server.nodes import online_nodes
from fedet.server.rules import Mean
from fedet.wire import messages
from fedet.wire.arrays import from_record, to_record
from fedet.wire.protocol import CLIPPING_NORM
from fedet.wire.tensors import as_float, checked_update

_HAS_ADAPTED = "fedet_has_adapted"  # A wrapper's norm overwrites its first one, with no sign of it.


def central_dp(
    *,
    clipping_norm: float,
    clients: int | None = None,
    noise_multiplier: float | None = None,
    target_epsilon: float | None = None,
    rounds: int | None = None,
    sample_rate: float | None = None,
    clients_per_round: int | None = None,
    max_participations: int | None = None,
    min_separation: int | None = None,
    correlated_noise: bool | None = None,
    delta: float = 1e-5,
    max_epsilon: float | None = None,
    strategy: stock.FedAvg | None = None,
    target_clipped_quantile: float | None = None,
    clip_on_clients: bool = False,
) -> stock.Strategy:
    """A strategy that hides each client in a clipped and noised mean, and reports the ε spent.

    Args:
        clipping_norm: The largest L2 norm that one update may have.
        clients: The size of the population. Limits on participation do not need it.
        noise_multiplier: The noise on the sum of updates, in units of `clipping_norm`.
        target_epsilon: Instead of that, the ε that `rounds` rounds may spend. No run spends more.
        rounds: The number of rounds that share `target_epsilon`. Under limits on participation
            the run ends after them, and they may go with `noise_multiplier` too.
        sample_rate: Each client's chance to be in a round. The draw is secret, which lowers ε.
        clients_per_round: Instead of that, a sample of fixed size. With neither, each round has
            all the clients.
        max_participations: The most rounds in which one client is asked. ε then rests on this
            limit and the next, and holds even if everyone knows who took part.
        min_separation: A client that is asked in round r is not asked before round r plus this.
        correlated_noise: Under those limits, whether later rounds take back part of the noise.
            None chooses the kind that leaves less noise in the models at the same ε.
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
    require_positive("clipping_norm", clipping_norm)
    require_positive("delta", delta, below=1)
    budgets = {"max_epsilon": max_epsilon, "target_epsilon": target_epsilon}
    for name, value in (budgets | {"noise_multiplier": noise_multiplier}).items():
        if value is not None:
            require_positive(name, value)
    clients, rounds = _count("clients", clients), _count("rounds", rounds)
    most = _count("max_participations", max_participations)
    gap = _count("min_separation", min_separation)
    limits = Participation(most, gap or 1) if most or gap else None
    if correlated_noise is not None and flag("correlated_noise", correlated_noise) and not limits:
        raise ConfigError("correlated_noise needs max_participations or min_separation.")
    policy = CentralDP(
        noise_multiplier=float(noise_multiplier or 0),
        clipping_norm=float(clipping_norm),
        sample_size=(size := _sample_size(clients, sample_rate, clients_per_round, limits)),
        population=clients,
        sample_rate=None if sample_rate is None else float(sample_rate),
        limits=limits,
        max_rounds=rounds if limits else None,
        noise=Noise(correlated_noise if limits else False),
        delta=float(delta),
        max_epsilon=min((float(e) for e in budgets.values() if e is not None), default=None),
        clips_on_clients=flag("clip_on_clients", clip_on_clients),
    )
    if rounds:
        policy.choose_noise(rounds)
    if target_epsilon and rounds and not noise_multiplier:
        policy.noise_multiplier = _noise_for(policy, target_epsilon, rounds)
    elif target_epsilon or not noise_multiplier or (rounds and not limits):
        raise ConfigError("Give central_dp either noise_multiplier, or target_epsilon with rounds.")
    if target_clipped_quantile is not None:
        # The paper's share of the noise, but never so much that the sum's grows by more than 16%.
        quantile = real("target_clipped_quantile", target_clipped_quantile, 1)
        stddev = max(size / 20, policy.noise_multiplier)
        policy.adaptation = Adaptation(quantile, stddev)
        policy.noise_multiplier = (policy.noise_multiplier**-2 - (2 * stddev) ** -2) ** -0.5
    return DPStrategy(policy, strategy)


def _count(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value, 1)


def _sample_size(
    clients: int | None, sample_rate: Any, clients_per_round: Any, limits: Participation | None
) -> float:
    """The number of clients in a round, or its expectation."""
    if sample_rate is not None and (limits or clients_per_round is not None):
        other = "limits on participation" if limits else "clients_per_round"
        raise ConfigError(f"Give central_dp either sample_rate or {other}, not both.")
    if clients is None:
        if limits and clients_per_round is not None:
            return whole("clients_per_round", clients_per_round, 1)
        raise ConfigError(
            "Give central_dp either clients, or clients_per_round with max_participations or "
            "min_separation."
        )
    if sample_rate is None:
        size = clients if clients_per_round is None else clients_per_round
        return whole("clients_per_round", size, 1, clients)
    require_positive("sample_rate", sample_rate)
    return clients * real("sample_rate", sample_rate, 1)


def _noise_for(policy: CentralDP, epsilon: float, rounds: int) -> float:
    """The least noise multiplier at which so many rounds spend at most ε."""
    if policy.limits:
        sensitivity = policy.limits.sensitivity(rounds, bool(policy.noise.is_correlated))
        return sensitivity * accounting.noise_for(epsilon, policy.delta, sample_rate=1.0, count=1)
    rate = policy.sample_rate
    noise = accounting.noise_for(epsilon, policy.delta, sample_rate=rate or 1.0, count=rounds)
    return noise * (REPLACED if not rate and policy.sample_size != policy.population else 1)


class DPStrategy(stock.Strategy):
    """What `central_dp` builds: the policy chooses the clients, and `strategy` their config."""

    def __init__(self, policy: CentralDP, strategy: stock.FedAvg | None) -> None:
        self.policy = policy
        self._needs_fedet = bool(
            strategy or policy.sample_rate or policy.adaptation or policy.limits
        )
        self._before: Tensors = {}
        if strategy is not None and not isinstance(strategy, stock.FedAvg):
            raise ConfigError(
                f"central_dp's strategy is {strategy!r:.80}, but must be FedAvg, FedProx or a "
                "server optimiser from flwr.serverapp.strategy, or a subclass of one."
            )
        self.strategy = copy.copy(strategy) or stock.FedAvg(min_evaluate_nodes=1)
        if self.strategy.fraction_train != 1:
            raise ConfigError(
                "central_dp samples the clients. Set sample_rate, not fraction_train."
            )
        # So that it waits for the sample, and makes one request. It takes 0 to mean "never".
        self.strategy.fraction_train, self.strategy.min_train_nodes = math.ulp(0), 1
        self.strategy.min_available_nodes = policy.fewest_online

    @property
    def noise_multiplier(self) -> float:
        return self.policy.noise_multiplier

    @property
    def clipping_norm(self) -> float:
        return self.policy.clipping_norm

    @property
    def correlated_noise(self) -> bool | None:
        """Without `rounds`, this is None until a run has chosen by its own number of rounds."""
        return self.policy.noise.is_correlated

    def privacy_spent(self) -> PrivacySpent:
        ledger, delta = self.policy.ledger, self.policy.delta
        return PrivacySpent(ledger.epsilon(delta), delta, len(ledger), "pld")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.policy.clips_on_clients:
            config[CLIPPING_NORM] = self.clipping_norm
        requests = list(self.strategy.configure_train(server_round, arrays, config, grid))
        nodes = self.policy.draw(online := online_nodes(grid)) if requests else []
        if not self._needs_fedet:
            self._before = {name: as_float(array) for name, array in from_record(arrays).items()}
            try:
                self.policy.begin(len(nodes), len(online))
            except BudgetSpentError as error:
                raise PrivacyBudgetExhausted(str(error)) from error
        return [Message(requests[0].content, node, "train") for node in nodes]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Only a stock server calls this. It has no program, so it goes by PyTorch's names."""
        if self._needs_fedet:
            raise ConfigError(
                "With sample_rate, limits on participation, strategy or target_clipped_quantile, "
                "central_dp must be the strategy of fedet.server_app or fedet.simulate."
            )
        before = {n: a for n, a in self._before.items() if not n.endswith("num_batches_tracked")}
        running = {n: float(n.endswith("mean")) for n in before if ".running_" in f".{n}"}
        clipping, mean, bits = self.policy.clipping(before, running), Mean(), []
        for reply in (reply for reply in replies if reply.has_content()):
            try:
                update = checked_update(self._before, messages.read_arrays(reply.content))
            except FedetError:
                continue
            clipped, bit = clipping.exactly(before, update)
            mean.add(clipped, 1)
            bits.append(bit)
        noised = self.policy.release(before, before | mean.result(), clipping, bits)
        return to_record(self._before | {n: as_float(a) for n, a in noised.items()}), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()


def policy_of_wrapper(wrapper: Any) -> CentralDP:
    """One of Flower's four DP wrappers as a policy. Its norm and its accountant follow that."""
    accountant = getattr(wrapper, "accountant", None)
    policy = CentralDP(
        noise_multiplier=wrapper.noise_multiplier,
        clipping_norm=wrapper.clipping_norm,
        sample_size=wrapper.num_sampled_clients,
        clips_on_clients=any("ClientSide" in cls.__name__ for cls in type(wrapper).__mro__),
    )
    if hasattr(wrapper, "target_clipped_quantile"):
        quantile, stddev = wrapper.target_clipped_quantile, wrapper.clipped_count_stddev
        policy.adaptation = Adaptation(quantile, stddev, wrapper.clip_norm_lr)
    if accountant is not None:
        config = accountant.config
        policy.population, policy.delta = config.population_size, config.target_delta
        policy.max_epsilon = config.max_epsilon

    def follow(cost: accounting.Release, count: int) -> None:
        if policy.adaptation:
            vars(wrapper).update({"clipping_norm": policy.clipping_norm, _HAS_ADAPTED: True})
        if accountant is not None and count > 0:
            sizes = wrapper.num_sampled_clients, config.population_size
            accountant.compose(GaussianPrivacyEvent(cost.noise_multiplier, *sizes), count)

    policy.on_release = follow
    return policy


def has_run(wrapper: Any, policy: CentralDP) -> str | None:
    """What a DP strategy still holds of an earlier run, if anything."""
    accountant = getattr(wrapper, "accountant", None)
    if policy.ledger or (accountant is not None and accountant.get_privacy_spent().num_releases):
        return "spent ε"
    return "clipping norm" if hasattr(wrapper, _HAS_ADAPTED) else None
