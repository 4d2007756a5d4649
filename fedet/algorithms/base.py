"""The two halves of a federated algorithm."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.fedbuff import FedBuff
from fedet.algorithms.server_round import ServerRound
from fedet.errors import ConfigError
from fedet.runtime import EvalResult


class Algorithm:
    """Decides what a client does in a round, and what the server does with the means.

    This class itself is plain local training. Override the methods that you need. `train` and
    `evaluate` run on the device, so they may use NumPy but not PyTorch. One instance serves many
    clients in many processes, so keep only settings on `self`, and all else in `client.state`
    and `server.state`.

    Example:
        Pull each client towards the model that it had a round before:

        >>> import fedet
        >>> from fedet import optim
        >>> class StayClose(fedet.Algorithm):
        ...     def train(self, client):
        ...         previous = client.state.get("previous", client.start)
        ...         client.fit(transform=optim.proximal(previous, 0.1))
        ...         client.state["previous"] = client.weights

    Attributes:
        needs_exact_means: Set it if clipping, noise or a strategy that does more than average
            would make the server half wrong, and not merely less accurate. Such a run is refused.
        trains: Clear it if the algorithm only finds something out. A run then has one round by
            default, leaves the model as it is, and gives it to no device.
    """

    needs_exact_means: ClassVar[bool] = False
    trains: ClassVar[bool] = True

    def start(self, server: ServerRound) -> None:
        """Before round 1, fill `server.state`, `server.send` and `server.expect`."""

    def train(self, client: ClientRound) -> None:
        """Train on one client. The weights that it is left with are its update."""
        client.fit()

    def evaluate(self, client: ClientRound) -> EvalResult:
        """Score the model on one client, with its `state["personal"]` if it has that."""
        return client.evaluate(weights=client.state.get("personal"))

    def update(self, server: ServerRound) -> None:
        """After the strategy has aggregated, use `server.mean` and prepare the next round."""


def call(method: Callable[[Any], Any], view: ClientRound | ServerRound) -> None:
    """Call an algorithm's method. Weights that it returns would be lost, so they are refused."""
    if isinstance(method(view), Mapping):
        owner = "client" if isinstance(view, ClientRound) else "server"
        raise ConfigError(
            f"{method.__qualname__} returned a dict, which nothing reads. To change the model, "
            f"assign to {owner}.weights."
        )


def check_algorithm(algorithm: object) -> Algorithm | None:
    if algorithm is None or isinstance(algorithm, Algorithm):
        return algorithm
    if isinstance(algorithm, FedBuff):
        raise ConfigError("FedBuff decides when clients work, so pass it as strategy=.")
    raise ConfigError(
        f"algorithm is {algorithm!r:.80}, but must be an instance of a fedet.Algorithm, such as "
        "fedet.algorithms.Scaffold()."
    )
