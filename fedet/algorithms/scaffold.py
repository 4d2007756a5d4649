"""SCAFFOLD: control variates against the drift of clients with unlike data."""

from dataclasses import dataclass

from fedet import optim
from fedet.algorithms.base import Algorithm
from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.server_round import ServerRound
from fedet.errors import ConfigError


@dataclass(frozen=True)
class Scaffold(Algorithm):
    """Corrects each gradient by the difference between the federation's and the client's own.

    This is option II of Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for
    Federated Learning" (2020). It doubles the traffic both ways, and each client keeps one more
    copy of the weights. The paper's global step size is the strategy's to take.

    The paper has clients of equal weight and plain SGD, and there this is its algorithm exactly.
    Otherwise the controls are weighted as the updates are, and the paper's K·η becomes the whole
    weight that the steps gave to their gradients, so that a control stays a mean gradient under
    momentum or a schedule.
    """

    def start(self, server: ServerRound) -> None:
        zeros = server.weights.zeros()
        server.state["sum"] = server.send["control"] = server.expect["change"] = zeros

    def train(self, client: ClientRound) -> None:
        shared = client.received["control"]
        own = client.state.get("control", 0)
        fit = client.fit(transform=optim.add(shared - own))
        if fit.effective_lr is None:
            raise ConfigError("Scaffold reads the mean gradient off SGD's steps. Use SGD.")
        if fit.effective_lr:
            change = (client.start - client.weights) / fit.effective_lr - shared
        else:  # At a rate of 0 the steps show nothing of the gradient.
            change = shared.zeros()
        client.state["control"] = own + change
        client.send["change"] = change

    def update(self, server: ServerRound) -> None:
        server.state["sum"] += server.examples * server.mean["change"]
        server.send["control"] = server.state["sum"] / server.population_examples
