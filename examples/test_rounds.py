"""Tests of a federated app, as its team would write them: `pytest examples/test_rounds.py`.

The `federation` and `check_parity` fixtures come with fedet.
"""

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg, FedMedian
from torch import nn

import fedet


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))


def make_data(seed):
    x = np.random.default_rng(seed).normal(size=(64, 2)).astype(np.float32)
    return x, (x.sum(axis=1) > 0).astype(np.int64)


BATCH = tuple(torch.from_numpy(array[:16]) for array in make_data(0))


@pytest.fixture(scope="session")
def program():
    return fedet.export(make_model(), nn.CrossEntropyLoss(), BATCH)


@pytest.fixture
def app(program):
    def client_fn(context):
        return fedet.ExecuTorchClient(program, train=make_data(context.node_config["partition-id"]))

    return fedet.client_app(client_fn)


def test_the_model_trains_as_in_pytorch(check_parity):
    check_parity(make_model(), nn.CrossEntropyLoss(), BATCH)  # Raises on a mismatch.


def test_the_federation_learns(federation, app, program):
    fed = federation(app, program, strategy=FedMedian(), config={"lr": 0.5}, test=make_data(9))
    rounds = [fed.run_round() for _ in range(5)]
    assert rounds[-1].metrics["accuracy"] > 0.9


def test_a_nan_never_reaches_the_model(federation, app, program):
    fed = federation(app, program, clients=3, strategy=FedAvg())
    fed.fail(1, "nan", round=1)
    record = fed.run_round()
    assert record.participants == (0, 2)
    assert "non-finite" in record.failures[0].reason
    mean = (record.updates[0]["2.bias"] + record.updates[2]["2.bias"]) / 2
    np.testing.assert_allclose(record.after["2.bias"], record.before["2.bias"] + mean, atol=1e-6)
