"""What all the clients of a run must agree on: the round config, and the columns of tables."""

import warnings

import pandas
import pytest
from flwr.app import ConfigRecord
from flwr.clientapp import ClientApp
from flwr.server import strategy as legacy

import fedet
from tests import fleet
from tests.fleet import IN_ORDER, assert_same

PARTS = fleet.partitions()
FRAMES = [pandas.DataFrame(x, columns=list("abcd")).assign(label=y) for x, y in PARTS]
SHUFFLED = [FRAMES[0], FRAMES[1][["label", *"cabd"]], FRAMES[2][[*"dcba", "label"]]]


def warnings_of(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fleet.simulate(**options)
    return [str(w.message) for w in caught if w.category is fedet.FedetWarning]


@pytest.mark.parametrize("key", ["optim", "max_grad_norm", "eps", "learning-rat", "clipping-norm"])
def test_a_key_that_nothing_reads_is_refused(key):
    with pytest.raises(fedet.ConfigError, match=f"config key {key!r}"):
        fleet.simulate(config={key: 0.5})


def test_a_key_that_a_mod_or_an_algorithm_might_read_is_not():
    class Own(fedet.Algorithm):
        pass

    config = {"temperature": 2.0}
    assert warnings_of(config=config, mods=[lambda m, c, call_next: call_next(m, c)]) == []
    assert warnings_of(config=config, algorithm=Own()) == []


def test_a_device_of_the_first_release_is_told_to_upgrade(federation):
    def as_released(content):
        content["fedet"] = ConfigRecord({"fedet-program": content["fedet"]["fedet-program"]})

    app, mod = fleet.app(), fleet.on_node(1, as_released)
    fed = federation(lambda *both: mod(*both, app), fleet.program(), config={"local-steps": 2})
    record = fed.run_round()
    assert (record.participants, record.failures[0].code) == ((0, 2), "old-device")


@pytest.mark.parametrize("key", ["server_round", "Server-Round"])
def test_every_spelling_of_the_round_gives_the_same_run(key):
    def run(key):
        strategy = legacy.FedAvg(on_fit_config_fn=lambda number: {key: number})
        options = {"dropout_rates": 0.4, "compression": "topk", "config": {"lr": 0.1}}
        return fleet.simulate(rounds=5, strategy=strategy, **options)

    assert_same(run(key).state_dict, run("server-round").state_dict)


@pytest.mark.parametrize("explicit", [False, True])
def test_each_node_of_a_stock_app_shuffles_in_its_own_way(federation, explicit):
    def client_fn(context):
        own = {"context": context} if explicit else {}
        return fedet.ExecuTorchClient(fleet.program(), PARTS[2], **own).to_client()

    def updates(app):
        return federation(app, fleet.program(), strategy=legacy.FedAvg()).run_round().updates

    stock = updates(ClientApp(client_fn=client_fn))
    assert (stock[0]["head.bias"] != stock[1]["head.bias"]).any()
    assert_same(stock[1], updates(fleet.app([PARTS[2]] * 3))[1])


def test_a_simulation_matches_columns_by_name():
    result = fleet.simulate(SHUFFLED, test=SHUFFLED[2], client_tests=SHUFFLED[::-1])
    expected = fleet.simulate(PARTS, test=PARTS[2], client_tests=PARTS[::-1])
    assert_same(result.state_dict, expected.state_dict)
    assert result.history[-1].loss == expected.history[-1].loss
    assert result.history[-1].client_loss == expected.history[-1].client_loss


def test_a_missing_and_an_extra_column_are_named():
    odd = FRAMES[1].rename(columns={"c": "e"})
    with pytest.raises(fedet.DataError, match=r"(?s)partitions\[1\].*'c'.*'e'"):
        fleet.simulate([FRAMES[0], odd])
    with pytest.raises(fedet.DataError, match=r"(?s)'c'.*'e'"):
        fleet.simulate(FRAMES, test=odd)


def test_a_fleet_takes_the_order_of_the_servers_test_data(federation):
    fed = federation(fleet.app(SHUFFLED), fleet.program(), test=FRAMES[0], config=IN_ORDER)
    assert_same(fed.run_round().after, fleet.simulate(rounds=1).state_dict)


def test_a_fleet_with_no_order_agrees_on_one_before_it_trains(federation):
    fed = federation(fleet.app(SHUFFLED), fleet.program(), config=IN_ORDER)
    first, second = fed.run_round(), fed.run_round()
    assert first.participants == second.participants == (0, 1, 2)
    trained = fleet.train(fleet.loaded(fleet.mlp, second.before), PARTS[2])
    fleet.assert_close({k: v + second.before[k] for k, v in second.updates[2].items()}, trained)


def test_a_run_that_starts_from_another_keeps_the_order_of_its_columns(tmp_path):
    first = fleet.simulate(FRAMES, run_dir=tmp_path)
    reversed_frames = [frame[[*"dcba", "label"]] for frame in FRAMES]
    for state in (first.state_dict, fedet.load_run(tmp_path).state_dict):
        second = fleet.simulate(reversed_frames, initial=state)
        assert_same(second.state_dict, fleet.simulate(rounds=4).state_dict)


def test_a_run_that_stops_early_scores_its_last_model(tmp_path):
    options = {"evaluate_every": 5, "test": PARTS[0], "keep_best": "loss", "run_dir": tmp_path}
    result = fleet.simulate(rounds=9, on_round=lambda record: record.round == 3, **options)
    assert [record.loss is None for record in result.history] == [True, True, False]
    assert (result.best.round, fedet.load_run(tmp_path).history) == (3, result.history)
    assert fleet.simulate(rounds=3, resume=True, **options).history == result.history


def test_the_result_has_the_personal_tensors_that_the_clients_chose():
    def client_fn(context):
        return fedet.ExecuTorchClient(train=PARTS[context.node_id], personal="head.bias")

    result = fleet.simulate(3, client_fn=client_fn)
    assert [list(own) for own in result.personal.values()] == [["head.bias"]] * 3
