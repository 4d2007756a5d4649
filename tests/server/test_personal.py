"""Personal tensors, as the server and its clients must agree on them."""

import pytest
from flwr.clientapp import ClientApp
from flwr.server import strategy as legacy

import fedet
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, mlp

PARTS = fleet.partitions()
HEAD = ["head.weight", "head.bias"]


def test_they_start_from_the_initial_weights():
    def scaled():
        return fleet.loaded(mlp, {name: 3 * array for name, array in fleet.state_of(mlp()).items()})

    result = fleet.simulate(initial=scaled().state_dict(), personal="head.*")
    state, own = fleet.fedavg(scaled, PARTS, 2, personal=HEAD)
    assert_close(result.state_dict, state)
    for client, expected in enumerate(own):
        assert_close(result.personal[client], expected)


@pytest.mark.parametrize("prebuilt", [False, True])
def test_they_last_under_a_stock_client_app(federation, prebuilt):
    def build(index):
        return fedet.ExecuTorchClient(fleet.program(), PARTS[index], personal="head.*").to_client()

    clients = [build(index) for index in range(3)]

    def client_fn(context):
        return clients[context.node_id] if prebuilt else build(context.node_id)

    options = {"strategy": legacy.FedAvg(), "personal": "head.*", "config": IN_ORDER}
    fed = federation(ClientApp(client_fn), fleet.program(), **options)
    for _ in range(3):
        fed.run_round()
    assert_close(fed.state_dict(), fleet.fedavg(mlp, PARTS, 3, personal=HEAD)[0])


@pytest.mark.parametrize("initial", [None, mlp().state_dict()], ids=["shared", "whole"])
def test_a_client_that_lacks_the_servers_patterns_fails(federation, initial):
    app = fleet.mixed(fleet.app(personal="head.*"), fleet.app())
    fed = federation(app, fleet.program(), clients=2, personal="head.*", initial=initial)
    (failure,) = fed.run_round().failures
    assert failure.client == 1
    assert "same personal" in failure.reason


def test_tensors_that_only_the_clients_take_as_personal_stay_out_of_the_mean(federation):
    app = fleet.mixed(fleet.app(personal="head.*"), fleet.app())
    record = federation(app, fleet.program(), clients=2, config=fleet.IN_ORDER).run_round()
    trained = fleet.train(fleet.mlp(), fleet.partitions()[1])
    fleet.assert_close({"head.weight": record.after["head.weight"]}, trained)
