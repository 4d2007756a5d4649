"""Clients that drop out, and clients that are slow."""

import numpy as np
import pytest
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, mlp

PARTS = fleet.partitions(16, 24, 40)
FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])


@FAMILIES
def test_clients_drop_out_at_their_own_rates(family):
    def run(seed):
        options = {"rounds": 60, "strategy": family.FedAvg(), "dropout_rates": [0, 0.3, 1]}
        return fleet.simulate(PARTS, seed=seed, **options).history

    history = run(0)
    failures = [failure for record in history for failure in record.failures]
    never, sometimes, always = np.bincount([failure.client for failure in failures])
    assert (never, always) == (0, 60)
    assert 8 <= sometimes <= 28
    assert {failure.reason for failure in failures} == {"The client dropped out."}
    assert [r.participants for r in run(1)] != [r.participants for r in history]


def test_secagg_recovers_from_a_dropout():
    parts = [*PARTS, *PARTS[:1]]
    result = fleet.simulate(parts, rounds=1, secagg=fedet.SecAgg(), dropout_rates=[0, 0, 0, 1])
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 1)[0], 1e-3)


@FAMILIES
def test_a_deadline_cuts_a_slow_client_short(family):
    config = IN_ORDER | {"deadline-seconds": 3}
    result = fleet.simulate(PARTS, strategy=family.FedAvg(), config=config, speeds=[100, 100, 4])
    # At 4 examples a second, the deadline passes during the second batch of 8.
    reached = [*PARTS[:2], tuple(array[:16] for array in PARTS[2])]
    assert_close(result.state_dict, fleet.fedavg(mlp, reached, 2)[0])
    assert [record.simulated_seconds for record in result.history] == [4, 4]
    assert "stopped early" in result.history[0].notes[0]


def test_a_round_waits_for_its_slowest_client_until_the_timeout():
    waited = fleet.simulate(PARTS, speeds=[4, 4, 2], client_tests=PARTS)
    assert [record.simulated_seconds for record in waited.history] == [20, 20]
    plain = fleet.simulate(PARTS, client_tests=PARTS).history[0]
    assert (plain.simulated_seconds, plain.bytes_up) == (None, waited.history[0].bytes_up)

    hurried = fleet.simulate(PARTS, speeds=[4, 4, 2], timeout=7)
    (failure,) = hurried.history[1].failures
    assert (failure.client, failure.code, failure.reason) == (2, "lost", "No reply came in time.")
    assert hurried.history[1].simulated_seconds == 7
    assert_close(hurried.state_dict, fleet.fedavg(mlp, PARTS[:2], 2)[0])
