"""Each built-in algorithm against its paper's definition, written in eager PyTorch."""

import numpy as np
import pytest
import torch
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from torch import nn

import fedet
from fedet.algorithms import Ditto, FedNova, Scaffold
from tests import fleet
from tests.fleet import BATCH, IN_ORDER, assert_close, assert_same, mlp, normed

LR = IN_ORDER["lr"]
UNEQUAL, EQUAL = fleet.partitions(10, 19, 36), fleet.partitions(20, 20, 20, 20)


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def as_state(weights):
    model = mlp()
    nn.utils.vector_to_parameters(weights.float(), model.parameters())
    return fleet.state_of(model)


def local_sgd(start, data, extra=lambda _: 0, *, epochs=1, lr=LR, momentum=0.0):
    """SGD from `start`, with `extra(weights)` added to each gradient. Also counts the steps."""
    model, weights, velocity, steps = mlp(), start.clone(), 0, 0
    x, y = map(torch.tensor, data)
    for _ in range(epochs):
        for xs, ys in zip(x.split(BATCH), y.split(BATCH), strict=True):
            nn.utils.vector_to_parameters(weights, model.parameters())
            loss = nn.functional.cross_entropy(model(xs), ys)
            gradient = torch.cat(
                [g.flatten() for g in torch.autograd.grad(loss, model.parameters())]
            )
            velocity = momentum * velocity + gradient + extra(weights)
            weights, steps = weights - lr * velocity, steps + 1
    return weights, steps


def mean(values, parts):
    sizes = [len(y) for _, y in parts]
    return sum(size * value for size, value in zip(sizes, values, strict=True)) / sum(sizes)


def scaffold(parts, sampled):
    """Algorithm 1 with option II. The server's control is the mean of all the clients' own."""
    x = vector(mlp())
    controls = [torch.zeros_like(x) for _ in parts]
    for clients in sampled:
        c, ends = mean(controls, parts), []
        for i in clients:
            y, steps = local_sgd(x, parts[i], lambda _, c=c, i=i: c - controls[i])
            controls[i] = controls[i] - c + (x - y) / (steps * LR)
            ends.append(y)
        x = mean(ends, [parts[i] for i in clients])
    return as_state(x)


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (UNEQUAL, {}),
        (UNEQUAL, {"strategy": legacy.FedAvg()}),
        (EQUAL, {"strategy": message.FedAvg(fraction_train=0.5)}),
        (EQUAL, {"dropout_rates": 0.3}),
    ],
    ids=["unequal", "legacy", "sampled", "dropouts"],
)
def test_scaffold(parts, options):
    result = fleet.simulate(parts, rounds=6, algorithm=Scaffold(), **options)
    sampled = [record.participants for record in result.history if record.updated]
    assert_close(result.state_dict, scaffold(parts, sampled))
    plain = fleet.simulate(parts, rounds=6, **options).state_dict
    assert abs(plain["head.bias"] - result.state_dict["head.bias"]).max() > 1e-3


def test_scaffolds_control_stays_the_mean_of_unequal_clients_that_take_turns():
    seen = {}

    class Watched(Scaffold):
        def train(self, client):
            super().train(client)
            seen[len(client.data)] = client.state["control"]

        def update(self, server):
            super().update(server)
            seen["server"] = server.send["control"]

    strategy = message.FedAvg(fraction_train=0.1)
    fleet.simulate(UNEQUAL, rounds=8, algorithm=Watched(), strategy=strategy)
    assert_close(seen["server"], mean([seen[len(y)] for _, y in UNEQUAL], UNEQUAL))


@pytest.mark.parametrize(("rho", "mu"), [(0.0, 0.0), (0.9, 0.0), (0.0, 0.5)])
@pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
def test_fednova(family, rho, mu):
    x = vector(mlp())
    for _ in range(3):
        gradients, norms = [], []
        for data in UNEQUAL:
            y, tau = local_sgd(x, data, lambda w, x=x: mu * (w - x), epochs=2, momentum=rho)
            norm = (tau - rho * (1 - rho**tau) / (1 - rho)) / (1 - rho)
            norms.append((1 - (1 - LR * mu) ** tau) / (LR * mu) if mu else norm)
            gradients.append((x - y) / (LR * norms[-1]))
        x = x - mean(norms, UNEQUAL) * LR * mean(gradients, UNEQUAL)
    config = IN_ORDER | {"local-epochs": 2, "momentum": rho, "proximal-mu": mu}
    result = fleet.simulate(rounds=3, algorithm=FedNova(), config=config, strategy=family.FedAvg())
    assert_close(result.state_dict, as_state(x))


def test_ditto():
    w = vector(mlp())
    own = [w] * len(UNEQUAL)
    for _ in range(3):
        own = [
            local_sgd(v, data, lambda v, w=w: 0.5 * (v - w), epochs=2, lr=0.05)[0]
            for v, data in zip(own, UNEQUAL, strict=True)
        ]
        w = mean([local_sgd(w, data)[0] for data in UNEQUAL], UNEQUAL)
    algorithm = Ditto(lam=0.5, epochs=2, lr=0.05)
    result = fleet.simulate(rounds=3, algorithm=algorithm, client_tests=UNEQUAL)
    assert_close(result.state_dict, as_state(w))
    for client, (v, (x, y)) in enumerate(zip(own, UNEQUAL, strict=True)):
        assert_close(result.personal[client], as_state(v))
        scores = fleet.loaded(mlp, as_state(v))(torch.tensor(x))
        loss = nn.functional.cross_entropy(scores, torch.tensor(y)).item()
        assert result.history[-1].client_scores[client]["loss"] == pytest.approx(loss, abs=1e-5)


def test_ditto_leaves_the_global_model_and_the_uploads_as_fedavg_has_them():
    options = {"build": normed, "config": {"lr": 0.1}}
    ditto, plain = fleet.simulate(algorithm=Ditto(), **options), fleet.simulate(**options)
    assert_same(ditto.state_dict, plain.state_dict)
    assert ditto.history[-1].train_loss == plain.history[-1].train_loss
    assert ditto.history[-1].bytes_up < plain.history[-1].bytes_up + 100


@pytest.mark.parametrize("algorithm", [Scaffold(), FedNova()], ids=str)
def test_buffers_are_averaged_and_other_entries_kept(algorithm):
    """With equal clients, the first round of either algorithm is FedAvg's."""
    options = {"parts": EQUAL, "build": normed, "rounds": 1, "initial": normed().state_dict()}
    result = fleet.simulate(algorithm=algorithm, **options)
    assert_close(result.state_dict, fleet.simulate(**options).state_dict, 1e-6)


@pytest.mark.parametrize("algorithm", [Scaffold(), FedNova()], ids=str)
def test_an_algorithm_for_sgd_refuses_adam(algorithm):
    with pytest.raises(fedet.FedetError, match="Use SGD"):
        fleet.simulate(algorithm=algorithm, config={"optimizer": "adam"})


@pytest.mark.parametrize("algorithm", [Scaffold(), FedNova()], ids=str)
def test_a_rate_of_zero_moves_nothing(algorithm):
    result = fleet.simulate(algorithm=algorithm, config={"lr": 0.0})
    assert_close(result.state_dict, fleet.state_of(mlp()), 1e-7)
    assert all(np.isfinite(record.train_loss) for record in result.history)
