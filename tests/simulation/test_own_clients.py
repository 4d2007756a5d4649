import pytest

import fedet
from tests import fleet
from tests.fleet import assert_close, assert_same, mlp

PARTS = fleet.partitions()


def client_fn_of(program):
    def client_fn(context):
        data = PARTS[context.node_config["partition-id"]]
        return fedet.ExecuTorchClient(program, data, data)

    return client_fn


@pytest.mark.parametrize("workers", [0, 1])
def test_a_client_fn_gives_what_the_same_partitions_do(workers):
    options = {"algorithm": fedet.algorithms.Scaffold(), "speeds": [5, 1, 4], "workers": workers}
    own = fleet.simulate(
        3, client_fn=client_fn_of(fleet.program()), evaluate_clients=True, **options
    )
    expected = fleet.simulate(client_tests=PARTS, **options)
    assert_same(own.state_dict, expected.state_dict)
    assert own.history == expected.history
    assert own.history[0].simulated_seconds == 19


def test_any_client_app_runs_and_takes_simulated_time():
    app = fleet.pytorch_app(mlp, PARTS, legacy=False)
    result = fleet.simulate(3, client_app=app, speeds=2)
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 2)[0])
    assert result.history[0].simulated_seconds == 18


@pytest.mark.parametrize(
    ("partitions", "options", "words"),
    [
        (PARTS, {"client_app": fleet.app()}, "partitions must be a whole number"),
        (3, {"client_app": fleet.app(), "client_fn": print}, "not both"),
        (3, {"client_fn": print, "client_tests": PARTS}, "evaluate_clients=True"),
        (3, {"client_app": fleet.app(), "mods": [print]}, "Build it with them"),
    ],
)
def test_what_would_have_no_effect_is_refused(partitions, options, words):
    with pytest.raises(fedet.ConfigError, match=words):
        fleet.simulate(partitions, **options)
