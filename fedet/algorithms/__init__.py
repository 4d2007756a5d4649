"""Federated algorithms: the class to derive your own from, and those that are built in."""

from fedet import runtime  # noqa: F401  # First, for the reason that `fedet._BELOW` gives.
from fedet.algorithms.base import Algorithm
from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.ditto import Ditto
from fedet.algorithms.fedbuff import FedBuff
from fedet.algorithms.fednova import FedNova
from fedet.algorithms.scaffold import Scaffold
from fedet.algorithms.server_round import ServerRound
from fedet.algorithms.statistics import Statistics
from fedet.algorithms.weights import Weights

__all__ = [
    "Algorithm",
    "ClientRound",
    "Ditto",
    "FedBuff",
    "FedNova",
    "Scaffold",
    "ServerRound",
    "Statistics",
    "Weights",
]

# A server names these, with their fields, and any client can then build them.
BUILT_IN: dict[str, type[Algorithm]] = {
    cls.__name__: cls for cls in (Ditto, FedNova, Scaffold, Statistics)
}


def is_custom(algorithm: Algorithm | None) -> bool:
    """Whether it is a user's own, which a client cannot build from its name."""
    return algorithm is not None and type(algorithm) not in BUILT_IN.values()
