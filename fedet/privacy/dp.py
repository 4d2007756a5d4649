"""Differential privacy: Flower's clipping, noise and accountant, without their traps."""

import contextlib
import functools
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from flwr import serverapp
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
    Strategy,
)

from fedet.aliases import Tensors
from fedet.checks import flag, require_positive, whole
from fedet.errors import ConfigError
from fedet.wire.arrays import as_float
from fedet.wire.flower import differential_privacy


@dataclass(frozen=True, kw_only=True)
class LocalDP:
    """Makes each update (ε, δ)-differentially private before it leaves the client.

    The update is clipped to `clipping_norm`, so any two differ by at most twice that, and gets
    Gaussian noise to match. The guarantee is for one round; rounds add up.
    """

    clipping_norm: float
    epsilon: float
    delta: float = 1e-5

    def __post_init__(self) -> None:
        require_positive("clipping_norm", self.clipping_norm)
        require_positive("epsilon", self.epsilon)
        require_positive("delta", self.delta, below=1)

    @property
    def stddev(self) -> float:
        """The standard deviation of the noise on each value."""
        return 2 * self.clipping_norm * _noise_multiplier(self.epsilon, self.delta)

    def apply(self, before: Tensors, after: Tensors) -> Tensors:
        """`after`, with its difference from `before` clipped and noised."""
        clipped, _ = clip(before, after, self.clipping_norm)
        with secret_noise():
            differential_privacy.add_gaussian_noise_inplace(list(clipped.values()), self.stddev)
        return clipped


def central_dp(
    *,
    clients: int,
    noise_multiplier: float,
    clipping_norm: float,
    clients_per_round: int | None = None,
    delta: float = 1e-5,
    max_epsilon: float | None = None,
    clip_on_clients: bool = False,
) -> Strategy:
    """FedAvg inside Flower's fixed-clipping wrapper, with the accountant that reports ε.

    Args:
        clients: The size of the population.
        noise_multiplier: The noise on the sum of updates, in units of `clipping_norm`.
        clipping_norm: The largest L2 norm that one update may have.
        clients_per_round: How many clients each round samples; by default, all.
        delta: The δ at which ε is reported.
        max_epsilon: The run ends before the round that would spend more than this.
        clip_on_clients: Clip on the clients, as SecAgg+ needs, and not on the server.
    """
    sampled = clients if clients_per_round is None else clients_per_round
    clients = whole("clients", clients, 1)
    sampled = whole("clients_per_round", sampled, 1, clients)
    require_positive("delta", delta, below=1)
    if max_epsilon is not None:
        require_positive("max_epsilon", max_epsilon)
    require_positive("noise_multiplier", noise_multiplier)
    require_positive("clipping_norm", clipping_norm)
    try:
        config = serverapp.PrivacyConfig(
            target_delta=delta,
            population_size=clients,
            neighboring_relation=serverapp.NeighboringRelation.ADD_OR_REMOVE_ONE,
            sampling_method=serverapp.SamplingMethod.NO_AMPLIFICATION,
            max_epsilon=max_epsilon,
        )
        accountant = serverapp.RdpAccountant(config)
    except ImportError as error:
        raise ConfigError("Reporting ε needs an extra: pip install 'fedet[dp]'.") from error
    except (TypeError, ValueError) as error:
        raise ConfigError(f"central_dp cannot work as set: {error}") from error
    # FedAvg samples the larger of its fraction and its minimum, and takes 0 to mean "never".
    inner = FedAvg(
        fraction_train=math.ulp(0),
        min_train_nodes=sampled,
        min_evaluate_nodes=1,
        min_available_nodes=sampled,
    )
    wrapper = (
        DifferentialPrivacyClientSideFixedClipping
        if flag("clip_on_clients", clip_on_clients)
        else DifferentialPrivacyServerSideFixedClipping
    )
    return wrapper(inner, noise_multiplier, clipping_norm, sampled, accountant=accountant)


def clip(before: Tensors, after: Tensors, norm: float) -> tuple[Tensors, bool]:
    """`after`, moved to within `norm` of `before`, and whether it had to move."""
    require_positive("clipping_norm", norm)
    start = {name: as_float(array) for name, array in before.items()}
    deltas = _deltas(start, after)
    clipped = differential_privacy.get_norm(deltas) > norm
    if clipped:
        differential_privacy.clip_inputs_inplace(deltas, norm)
    moved = zip(start.items(), deltas, strict=True)
    return {name: as_float(array + delta) for (name, array), delta in moved}, clipped


def distance(before: Tensors, after: Tensors) -> float:
    """The L2 norm of an update."""
    return float(differential_privacy.get_norm(_deltas(before, after)))


def nonzero(before: Tensors, after: Tensors) -> Tensors:
    """`after`, one rounding step off `before` if they are equal.

    Flower's server-side clipping divides by the norm of the update.
    """
    if differential_privacy.get_norm([after[name] - array for name, array in before.items()]):
        return after
    name = next(name for name, array in after.items() if array.size)
    nudged = after[name].copy()
    nudged.flat[0] += max(abs(np.spacing(nudged.flat[0])), 1e-12)
    return after | {name: nudged}


@contextlib.contextmanager
def secret_noise() -> Iterator[None]:
    """Reseed NumPy's global generator from the system for a while.

    Flower draws its noise from that generator, which scripts often seed with a constant.
    """
    state = np.random.get_state()
    np.random.seed(np.frombuffer(secrets.token_bytes(32), np.uint32))
    try:
        yield
    finally:
        np.random.set_state(state)


def _deltas(before: Tensors, after: Tensors) -> list[np.ndarray]:
    """`after` minus `before` in float64. A frozen infinity has not moved."""
    return [
        np.subtract(
            after[name], array, out=np.zeros(array.shape), where=np.isfinite(array), dtype=float
        )
        for name, array in before.items()
    ]


@functools.cache
def _noise_multiplier(epsilon: float, delta: float) -> float:
    """The least noise for (ε, δ), by Theorem 8 of Balle and Wang (2018).

    The classical formula, which Flower's `LocalDpMod` uses, is proven only for ε below 1, and
    adds too little noise for large ε.
    """

    def cdf(x: float) -> float:
        return math.erfc(-x / math.sqrt(2)) / 2

    def delta_at(sigma: float) -> float:
        tail = cdf(-1 / (2 * sigma) - epsilon * sigma)
        scaled_tail = math.exp(epsilon + math.log(tail)) if tail else 0.0
        return cdf(1 / (2 * sigma) - epsilon * sigma) - scaled_tail

    low, high = 1e-12, 1e12
    for _ in range(100):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if delta_at(middle) > delta else (low, middle)
    return high
