import numpy as np
import pytest
import torch
from flwr.client import NumPyClient

import fedet
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp, normed

DATA = fleet.examples(20)


def client_for(build=mlp, **options):
    return fedet.ExecuTorchClient(fleet.program(build), train=DATA, test=DATA, **options)


def fit(client, config=IN_ORDER):
    initial = fedet.initial_arrays(fleet.program()).to_numpy_ndarrays()
    return dict(zip(client.parameter_names, client.fit(initial, config)[0], strict=True))


def test_parameters_are_the_float_state_under_its_names():
    client, state = client_for(normed), fleet.state_of(normed())
    assert isinstance(client, NumPyClient)
    absent = {"frozen.weight", "frozen.bias", "tied.weight", "bn.num_batches_tracked"}
    assert client.parameter_names == [name for name in state if name not in absent]
    for name, array in zip(client.parameter_names, client.get_parameters({}), strict=True):
        np.testing.assert_array_equal(array, state[name], strict=True)


def test_the_config_drives_training_as_in_pytorch():
    config = {"epochs": 2.0, "learning_rate": "0.05", "momentum": 0.9, "nesterov": "true"}
    config |= {"weight_decay": 0.01, "shuffle": "false"}
    client = client_for()
    expected = fleet.train(
        mlp(), DATA, epochs=2, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01
    )
    assert_close(fit(client, config), expected)
    assert_close(dict(zip(expected, client.get_parameters({}), strict=True)), expected)


@pytest.mark.parametrize("key", ["proximal_mu", "proximal-mu"])
def test_fedprox_is_the_papers_objective(key):
    config = IN_ORDER | {key: 2.0, "epochs": 3, "momentum": 0.5}
    assert_close(fit(client_for(), config), fleet.train(mlp(), DATA, epochs=3, mu=2, momentum=0.5))


def test_scores_are_pytorchs_and_every_value_is_a_built_in_scalar():
    client = client_for(metrics={"top": lambda outputs, _: np.float32(1)})
    loss, count, scores = client.evaluate(client.get_parameters({}), {})
    outputs, labels = mlp()(torch.tensor(DATA[0])), torch.tensor(DATA[1])
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(outputs, labels).item())
    accuracy = (outputs.argmax(1) == labels).float().mean().item()
    assert (count, scores) == (20, {"accuracy": pytest.approx(accuracy), "top": 1})
    _, count, metrics = client.fit(client.get_parameters({}), {})
    properties = client.get_properties({})
    assert properties["program-digest"] == fleet.program().digest
    values = [loss, count, *scores.values(), *metrics.values(), *properties.values()]
    assert {type(value) for value in values} <= {bool, int, float, str}


def test_a_whole_state_dict_is_mirrored():
    request, expected = fleet.state_of(normed()), fleet.train(normed(), DATA)
    request["bn.num_batches_tracked"] += 10
    arrays = [array.astype(np.float64) for array in request.values()]
    reply = dict(zip(request, client_for(normed).fit(arrays, IN_ORDER)[0], strict=True))
    assert [array.shape for array in reply.values()] == [array.shape for array in arrays]
    assert reply["bn.num_batches_tracked"] == 13
    assert_close(reply, expected)


def test_a_negative_variance_is_floored():
    client = client_for(normed)
    arrays = client.get_parameters({})
    index = client.parameter_names.index("bn.running_var")
    arrays[index][:] = -50
    assert np.isfinite(client.evaluate(arrays, {})[0])
    assert (client.fit(arrays, {})[0][index] >= 0).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays[:-1], "Got 3 arrays, but this program takes 4"),
        (lambda arrays: [arrays[0].T, *arrays[1:]], r"body.weight has shape \(4, 8\), not \(8, 4"),
        (lambda arrays: [*arrays[:3], arrays[3] * np.nan], "head.bias"),
    ],
)
def test_wrong_arrays_are_refused_and_change_nothing(change, message):
    client = client_for()
    before = client.state_dict()
    with pytest.raises(fedet.StateError, match=message):
        client.fit(change(client.get_parameters({})), {})
    assert_same(client.state_dict(), before)


def test_the_seed_depends_on_the_run_the_round_and_the_client():
    def trained(client_id=0, **config):
        config = {"seed": 0, "server_round": 1} | config
        return fit(client_for(client_id=client_id), config)["head.bias"].tobytes()

    assert len({trained(), trained(), trained(1), trained(seed=1), trained(server_round=2)}) == 4


def test_a_deadline_returns_partial_work_with_true_counts():
    client = client_for()
    _, count, metrics = client.fit(client.get_parameters({}), {"deadline-seconds": 1e-9})
    assert (count, metrics["steps"], metrics["stopped_early"]) == (fleet.BATCH, 1, True)


def test_personal_tensors_stay_on_their_client_and_are_echoed():
    store = {}
    client, other = client_for(personal="head.*", store=store), client_for(personal="head.*")
    assert client.parameter_names == ["body.weight", "body.bias"]
    initial = fleet.state_of(mlp())
    request = initial | {"head.bias": np.full(3, 9, np.float32)}
    reply = dict(zip(request, client.fit(list(request.values()), IN_ORDER)[0], strict=True))
    expected = fleet.train(fleet.loaded(mlp, request), DATA)
    assert_close(reply, expected | {name: request[name] for name in ("head.weight", "head.bias")})
    assert_close(client.state_dict(), expected)
    assert_same(other.state_dict(), initial)
    reborn = client_for(personal="head.*", store=store).state_dict()
    np.testing.assert_array_equal(reborn["head.bias"], client.state_dict()["head.bias"])


@pytest.mark.parametrize(("pattern", "message"), [("hed.*", "no tensor"), ("*", "every tensor")])
def test_a_useless_pattern_is_refused(pattern, message):
    with pytest.raises(fedet.ConfigError, match=message):
        client_for(personal=[pattern])


@pytest.mark.parametrize("options", [{"personal": 3}, {"metrics": [len]}, {"store": "folder"}])
def test_an_option_of_the_wrong_type_is_refused(options):
    with pytest.raises(fedet.ConfigError, match=next(iter(options))):
        client_for(**options)


def test_a_config_of_the_wrong_type_is_refused():
    with pytest.raises(fedet.ConfigError, match="config is None"):
        fit(client_for(personal=None), None)


def test_a_client_without_data_says_so():
    client = fedet.ExecuTorchClient(fleet.program())
    for call, option in ((client.fit, "train="), (client.evaluate, "test=")):
        with pytest.raises(fedet.DataError, match=option):
            call(client.get_parameters({}), {})
