"""Ditto: a personal model for each client, held near the global one."""

from dataclasses import dataclass

from fedet import optim
from fedet.algorithms.base import Algorithm
from fedet.algorithms.client_round import ClientRound
from fedet.checks import real, whole


@dataclass(frozen=True)
class Ditto(Algorithm):
    """Trains the global model as usual, and then a personal one that never leaves the client.

    From Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization" (2021).
    A personal model starts as the first global one that its client sees, and is the one that the
    client evaluates.

    Args:
        lam: The paper's λ, the strength of the pull to the global model. At 0 each client learns
            alone.
        epochs: The personal model's epochs in a round. By default it trains as the global one does.
        lr: Its learning rate. The default is the round's.
    """

    lam: float = 0.1
    epochs: int | None = None
    lr: float | None = None

    def __post_init__(self) -> None:
        real("lam", self.lam)
        if self.epochs is not None:
            whole("epochs", self.epochs, 1)
        if self.lr is not None:
            real("lr", self.lr)

    def train(self, client: ClientRound) -> None:
        personal = client.state.get("personal") or client.state_dict()
        client.fit()
        own = {"epochs": self.epochs, "lr": self.lr}
        client.state["personal"] = client.fit_copy(
            personal,
            transform=optim.proximal(client.start, self.lam),
            proximal_mu=0.0,
            **{name: value for name, value in own.items() if value is not None},
        )
