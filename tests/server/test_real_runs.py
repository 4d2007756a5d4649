"""What a real run keeps by default, on the server and on the devices."""

import pytest

import fedet
from fedet.algorithms import Ditto
from fedet.server import run
from fedet.wire import messages
from tests import fleet
from tests.fleet import assert_close, assert_same, mlp, normed
from tests.real import serve

PARTS = fleet.partitions()


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return [tmp_path / str(index) for index in range(3)]


def delivered(**options):
    def client_fn(context):
        data = PARTS[context.node_config["partition-id"]]
        return fedet.ExecuTorchClient(None, data, data, **options)

    return fedet.client_app(client_fn)


def served(folder):
    return fedet.Device(folder).latest_model().state_dict()


def test_a_run_saves_itself_and_gives_each_device_its_result(folders):
    result, _ = serve(delivered(), folders, rounds=2)
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 2)[0])
    assert_same(fedet.load_run(result.run_dir).state_dict, result.state_dict)
    for folder in folders:
        assert_same(served(folder), result.state_dict)


def test_with_keep_best_the_devices_get_the_best_model(folders):
    options = {"config": lambda number: {"lr": 0.1 if number < 3 else 90}, "test": PARTS[2]}
    result, _ = serve(delivered(), folders, rounds=3, keep_best="loss", **options)
    assert result.best.round == 2
    assert_same(served(folders[0]), result.best.state_dict)


@pytest.mark.parametrize("build", [mlp, normed], ids=["same program", "new program"])
def test_a_run_that_does_not_end_leaves_the_devices_their_model(folders, build):
    def crash(_):
        raise InterruptedError

    trained, _ = serve(delivered(), folders)
    with pytest.raises(InterruptedError):
        serve(delivered(), folders, fleet.program(build), on_round=crash)
    assert_same(served(folders[0]), trained.state_dict)


def test_each_node_has_a_folder_of_its_own_by_default(folders, tmp_path):
    serve(delivered(personal="head.*"), [None] * 3, personal="head.*")
    heads = [served(folder)["head.bias"] for folder in tmp_path.glob("state/fedet/nodes/*")]
    expected = fleet.fedavg(mlp, PARTS, 1, personal=["head.bias"])[1]
    assert sorted(head[0] for head in heads) == pytest.approx(
        sorted(own["head.bias"][0] for own in expected), abs=1e-6
    )


def test_what_top_k_left_over_does_not_enter_another_run(folders):
    first, second = (serve(delivered(), folders, compression="topk:0.1")[0] for _ in range(2))
    assert_close(second.state_dict, first.state_dict, 1e-7)


def test_a_round_ends_soon_after_its_quorum(folders):
    app = delivered()

    def one_is_silent(request, context):
        return None if context.node_config["partition-id"] == 2 else app(request, context)

    result, _ = serve(one_is_silent, folders, quorum=2, timeout=3600, min_clients=3, deliver=False)
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS[:2], 1)[0])
    assert [failure.code for failure in result.history[0].failures] == ["lost"]


def test_personal_tensors_are_served_with_the_model_that_they_go_with(folders):
    options = {"config": lambda number: {"lr": 0.1 if number < 2 else 9}, "personal": "head.*"}
    options |= {"rounds": 2, "keep_best": "loss", "evaluate_clients": True}
    result, _ = serve(delivered(personal="head.*"), folders[:1], **options)
    assert result.best.round == 1
    score = fedet.Device(folders[0]).latest_model().evaluate(PARTS[0])
    assert score.loss == pytest.approx(result.history[-1].loss)


def test_a_device_whose_data_is_broken_still_takes_the_model(folders):
    def client_fn(context):
        is_broken = context.node_config["partition-id"]
        return fedet.ExecuTorchClient(None, (PARTS[0][0], [0]) if is_broken else PARTS[0])

    result, _ = serve(fedet.client_app(client_fn), folders[:2])
    assert [failure.code for failure in result.history[0].failures] == ["data"]
    assert_same(served(folders[1]), result.state_dict)


def test_a_device_serves_the_model_of_an_algorithm_that_only_it_has(folders):
    serve(delivered(algorithm=Ditto(lam=0)), folders[:2], rounds=2)
    assert_close(served(folders[1]), fleet.train(mlp(), PARTS[1], epochs=2))


def test_what_a_client_spent_in_a_round_below_its_quorum_is_counted(folders, monkeypatch):
    def client_fn(context):
        return fedet.ExecuTorchClient(fleet.program(), PARTS[0])

    def second_declines_once(request, context):
        index = context.node_config["partition-id"]
        asked.append(index)
        if index and asked.count(index) == 1:
            return messages.error_reply(request, "Not now.", "declined")
        return app(request, context)

    monkeypatch.setattr(run, "_FIRST_PAUSE", 0)
    app, asked = fedet.client_app(client_fn, local_dp=fedet.LocalDP(clipping_norm=1, epsilon=1)), []
    result, _ = serve(second_declines_once, folders[:2], quorum=2, min_clients=2, deliver=False)
    ledgers = [fedet.Device(folder).ledger.read() for folder in folders[:2]]
    assert (len(result.history), *map(len, ledgers)) == (1, 2, 1)
    assert sorted(result.client_epsilons.values()) == sorted(each.epsilon(1e-5) for each in ledgers)
