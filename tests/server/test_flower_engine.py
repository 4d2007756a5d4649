import pytest
from flwr.server.strategy import FedAvg
from flwr.simulation import run_simulation

import fedet
from tests import fleet


@pytest.mark.slow
def test_both_apps_give_on_flowers_engine_what_simulate_gives():
    program, parts = fleet.program(), fleet.partitions()

    def client_fn(context):
        data = parts[context.node_config["partition-id"]]
        return fedet.ExecuTorchClient(program, data, data, personal="head.*")

    options = {"rounds": 2, "config": {"lr": 0.1}, "personal": "head.*", "secagg": fedet.SecAgg()}
    server = fedet.server_app(
        program, strategy=FedAvg(), min_clients=3, timeout=240, evaluate_clients=True, **options
    )
    client = fedet.client_app(client_fn, require_secagg=True)
    run_simulation(server, client, 3, backend_config={"client_resources": {"num_cpus": 1}})
    expected = fleet.simulate(client_tests=parts, **options)
    fleet.assert_close(server.result.state_dict, expected.state_dict, 1e-4)
    assert server.result.history[-1].loss == pytest.approx(expected.history[-1].loss, abs=1e-4)
