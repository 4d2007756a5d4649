"""FedNova: averaging that does not favour the clients that take more steps."""

import math
from dataclasses import dataclass

from fedet.algorithms.base import Algorithm
from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.server_round import ServerRound
from fedet.errors import ConfigError


@dataclass(frozen=True)
class FedNova(Algorithm):
    """Averages the clients' mean gradients, and then steps as far as the average client did.

    From Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization" (2020). A client's `length` is the paper's η·‖a‖₁, for SGD with any momentum and
    schedule. With FedProx's term it is the paper's too, which has plain SGD at one rate.
    """

    needs_exact_means = True

    def start(self, server: ServerRound) -> None:
        server.expect["length"] = 0.0

    def train(self, client: ClientRound) -> None:
        fit, mu = client.fit(), client.options["proximal_mu"]
        if (length := fit.effective_lr) is None:
            raise ConfigError("FedNova normalises the steps of SGD. Use SGD.")
        if mu:
            lr = client.options["lr"]
            if not math.isclose(length, lr * fit.steps):
                raise ConfigError("FedNova takes proximal-mu only with no momentum or schedule.")
            length = (1 - (1 - lr * mu) ** fit.steps) / mu
        if length:
            client.weights = client.start + (client.weights - client.start) / length
        client.send["length"] = length

    def update(self, server: ServerRound) -> None:
        server.weights = server.start + server.mean["length"] * (server.weights - server.start)
