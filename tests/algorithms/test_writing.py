"""What a researcher meets who writes an algorithm, and the slips that must not pass silently."""

import copy

import numpy as np
import pytest

import fedet
from fedet.algorithms import FedBuff, Weights
from tests import fleet

TRAIN, TEST, _ = fleet.partitions()
IN_ORDER = {"lr": 0.1, "shuffle": False}


def client_with(**methods):
    algorithm = type("Own", (fedet.Algorithm,), methods)()
    return fedet.ExecuTorchClient(fleet.program(), TRAIN, TEST, algorithm=algorithm)


def trained(train):
    client = client_with(train=lambda self, client: train(client))
    return client.fit(client.get_parameters(), IN_ORDER)[0]


def test_fine_tuning_before_a_score_never_sees_the_test_examples():
    client = client_with(evaluate=lambda self, c: c.evaluate(weights=c.fit_copy(c.start)))
    loss, count, _ = client.evaluate(client.get_parameters(), IN_ORDER)
    trainer = fedet.Trainer(fleet.program())
    trainer.fit(TRAIN, **IN_ORDER)
    assert (loss, count) == (trainer.evaluate(TEST).loss, len(TEST[1]))


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda c: c.weights.update(c.start), "read-only"),
        (lambda c: c.weights.__setitem__(*c.start.copy().popitem()), "read-only"),
        (lambda c: [array.fill(0) for array in c.weights.values()], "read-only"),
        (lambda c: setattr(c, "weight", c.start), "client.weight is"),
        (lambda c: setattr(c, "weighs", c.start), "no attribute 'weighs'"),
        (lambda c: c.start * 2, "assign to client.weights"),
        (lambda c: c.state["absent"], r"KeyError: 'absent' \(in test_writing.py, line \d+\)"),
    ],
)
def test_a_slip_on_the_client_is_an_error(slip, words):
    with pytest.raises(fedet.FedetError, match=words):
        trained(slip)


@pytest.mark.parametrize("copied", [Weights.copy, copy.deepcopy])
def test_a_changed_copy_of_the_weights_becomes_the_update(copied):
    def train(client):
        weights = copied(client.weights)
        for name in weights:
            weights[name] *= 0
        client.weights |= weights
        client.weights += 1 + client.state_dict().only(client.start)

    assert all(np.all(array == 1) for array in trained(train))


def test_weights_that_the_server_half_returns_are_refused():
    class Halving(fedet.Algorithm):
        def update(self, server):
            return server.weights / 2

    with pytest.raises(fedet.ConfigError, match=r"assign to server\.weights"):
        fleet.simulate(algorithm=Halving())


def test_fedbuff_as_an_algorithm_is_sent_to_the_right_argument():
    with pytest.raises(fedet.ConfigError, match="strategy="):
        fleet.simulate(algorithm=FedBuff())
