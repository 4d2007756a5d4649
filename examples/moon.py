"""MOON (Li, He and Song, 2021) as an algorithm of your own. It uploads what FedAvg does."""

import torch
import torch.nn.functional as F
from torch import nn

import fedet
from fedet.data import digits, dirichlet


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return {"logits": self.head(z := self.body(x)), "z": z}


def loss(out, y, mu=1.0, temperature=0.5):
    """Draw each representation to the global model's, and away from the client's last one's."""
    near = torch.stack([F.cosine_similarity(out["z"], y[key]) for key in ("global", "last")], 1)
    contrast = -F.log_softmax(near / temperature, dim=1)[:, 0].mean()
    return F.cross_entropy(out["logits"], y["label"]) + mu * contrast


class Moon(fedet.Algorithm):
    def with_representations(self, client):
        models = {"global": client.start, "last": client.state.get("last", client.start)}

        def add(x, label):
            z = {key: client.predict(x, weights=w, output="z") for key, w in models.items()}
            return x, {"label": label, **z}

        return client.data.map(add)

    def train(self, client):
        client.fit(self.with_representations(client))
        client.state["last"] = client.weights

    def evaluate(self, client):
        return client.evaluate(self.with_representations(client))


if __name__ == "__main__":
    torch.manual_seed(0)
    train, test = digits()
    z = torch.randn(32, 32)
    example = train[0][:32], {"label": train[1][:32], "global": z, "last": -z}
    program = fedet.export(Net(), loss, example)
    parts, config = dirichlet(train, 8, alpha=0.3), {"local-epochs": 3, "lr": 0.05, "momentum": 0.9}
    fedet.simulate(program, parts, algorithm=Moon(), config=config, client_tests=[test] * 8)
