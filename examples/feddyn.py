"""FedDyn (Acar et al., 2021) as an algorithm of your own. It uploads what FedAvg does."""

from dataclasses import dataclass

import torch
from torch import nn

import fedet
from fedet import optim
from fedet.data import digits, dirichlet


@dataclass
class FedDyn(fedet.Algorithm):
    """Each client's loss gets a linear term, which moves its optimum to the federation's."""

    alpha: float = 0.1
    needs_exact_means = True

    def train(self, client):
        gradient = client.state.get("gradient", client.start.zeros())
        client.fit(transform=optim.add(-gradient), proximal_mu=self.alpha)
        client.state["gradient"] = gradient - self.alpha * (client.weights - client.start)
        client.weight = 1  # The paper's mean is over clients, and not over examples.

    def update(self, server):
        moved = (server.weights - server.start) * (server.clients / server.population)
        server.state["h"] = server.state.get("h", 0) - self.alpha * moved
        server.weights -= server.state["h"] / self.alpha


if __name__ == "__main__":
    torch.manual_seed(0)
    train, test = digits()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    program = fedet.export(model, nn.CrossEntropyLoss(), (train[0][:32], train[1][:32]))
    parts, config = dirichlet(train, 8, alpha=0.3), {"local-epochs": 3, "lr": 0.1}
    fedet.simulate(program, parts, algorithm=FedDyn(), config=config, test=test)
