import dataclasses
import inspect
import random

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.algorithms import Scaffold
from fedet.simulation.grid import LocalGrid
from fedet.simulation.jobs import run_job
from fedet.wire.flower import serde
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp, normed

PARTS = fleet.partitions()
FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])


@pytest.mark.parametrize("build", [mlp, normed])
def test_three_fedavg_rounds_over_unequal_clients_match_pytorch(build):
    config = IN_ORDER | {"local-epochs": 2, "momentum": 0.9}
    result = fleet.simulate(build=build, rounds=3, config=config)
    assert_close(result.state_dict, fleet.fedavg(build, PARTS, 3, epochs=2, momentum=0.9)[0], 1e-4)
    fedet.Trainer(fleet.program(build)).load_state_dict(result.state_dict)


@FAMILIES
def test_the_seed_alone_decides_the_result(family):
    def run(seed):
        random.seed()
        state = random.getstate()
        fraction = {"fraction_fit" if family is legacy else "fraction_train": 0.5}
        parts = fleet.partitions(*range(10, 16))
        result = fleet.simulate(parts, strategy=family.FedAvg(**fraction), config={}, seed=seed)
        assert random.getstate() == state
        return result

    first, again, other = run(1), run(1), run(2)
    assert_same(first.state_dict, again.state_dict)
    assert first.history == again.history != other.history


@FAMILIES
def test_the_order_of_replies_does_not_matter(family):
    app = fleet.app()
    grid = LocalGrid(3, lambda jobs: [run_job(app, job) for job in reversed(list(jobs))])
    server = fedet.server_app(fleet.program(), rounds=2, strategy=family.FedAvg())
    server(grid, Context(1, 0, {}, RecordDict(), {}))
    expected = fleet.simulate(strategy=family.FedAvg(), config=None)
    assert_same(server.result.state_dict, expected.state_dict)


@FAMILIES
def test_config_may_be_a_function_of_the_round(family):
    def config(number):
        return IN_ORDER | {"lr": 0.1 if number == 1 else 0.0}

    result = fleet.simulate(strategy=family.FedAvg(), config=config)
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 1)[0])


@FAMILIES
def test_the_history(family):
    test = fleet.examples(50)
    result = fleet.simulate(strategy=family.FedAvg(), test=test, client_tests=PARTS)
    trainer = fedet.Trainer(fleet.program())
    trainer.load_state_dict(result.state_dict)
    record, central = result.history[-1], trainer.evaluate(test)
    assert (record.round, record.participants, record.num_examples) == (2, (0, 1, 2), 65)
    assert (record.loss, record.metrics) == (central.loss, central.metrics)
    pooled = trainer.evaluate(tuple(map(np.concatenate, zip(*PARTS, strict=True))))
    assert record.client_loss == pytest.approx(pooled.loss)
    assert record.client_metrics == pytest.approx(pooled.metrics)
    assert record.client_scores[1]["loss"] == trainer.evaluate(PARTS[1]).loss
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.loss = 0


@pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "int8"}, {"algorithm": Scaffold()}], ids=str
)
def test_a_simulation_gives_what_messages_would_and_counts_their_bytes(family, options):
    app, crossed = fleet.app(), []

    def measured(request, context):
        size = serde.recorddict_to_proto(request.content).ByteSize()
        reply = app(request, context)
        crossed.append([size, serde.recorddict_to_proto(reply.content).ByteSize()])
        return reply

    options = options | {"evaluate_clients": True, "metrics": {"f1": fedet.metrics.f1}}
    direct = fleet.simulate(strategy=family.FedAvg(), client_tests=PARTS, **options)
    coded = fleet.simulate(3, strategy=family.FedAvg(), client_app=measured, **options)
    assert direct.history == coded.history
    fleet.assert_same(direct.state_dict, coded.state_dict)
    counted = [(record.bytes_down, record.bytes_up) for record in direct.history]
    assert np.sum(crossed, axis=0).tolist() == np.sum(counted, axis=0).tolist()


def test_what_flower_could_not_send_fails_only_its_own_client():
    def spoil(message, context):
        if context.node_id == 3:
            return message
        reply = app(message, context)
        if context.node_id == 4:
            reply.content["arrays"]["head.bias"].dtype = np.dtype("f4")
        return reply

    app = fleet.app([*PARTS, *PARTS[:2]])
    record = fleet.simulate(5, rounds=1, client_app=spoil).history[0]
    assert record.participants == (0, 1, 2)
    echoed, malformed = (failure.reason for failure in record.failures)
    assert "no reply" in echoed
    assert "Flower cannot send" in malformed


def test_a_bad_partition_is_one_failed_client():
    x, y = PARTS[0]
    parts = [*PARTS, (x[:0], y[:0]), (x[:, :2], y), (x, y + 7), (x * np.nan, y), None, "text"]
    result = fleet.simulate(parts)
    assert [failure.client for failure in result.history[0].failures] == list(range(3, 9))
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 2)[0])


def test_only_sampled_partitions_are_read():
    read = []

    class Lazy:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            read.append(index)
            return fleet.examples(9, index)

    result = fleet.simulate(Lazy(), rounds=1, strategy=message.FedAvg(fraction_train=0.003))
    assert tuple(read) == result.history[0].participants


@pytest.mark.parametrize(("build", "prefix"), [(mlp, "head."), (normed, "bn.")])
def test_fedper_and_fedbn_match_pytorch(build, prefix):
    names = [name for name in build().state_dict() if name.startswith(prefix)]
    result = fleet.simulate(build=build, rounds=3, personal=f"{prefix}*", client_tests=PARTS)
    state, own = fleet.fedavg(build, PARTS, 3, personal=names)
    assert_close(result.state_dict, state)
    for client, expected in enumerate(own):
        assert list(result.personal[client]) == names
        assert_close(result.personal[client], expected)


def test_personal_tensors_do_not_travel(federation):
    fed = federation(fleet.app(personal="head.*"), fleet.program(), personal="head.*")
    assert list(fed.run_round().updates[0]) == ["body.weight", "body.bias"]


def test_with_personal_tensors_the_test_set_scores_the_clients_own_models():
    x, y = map(torch.tensor, test := fleet.examples(50, seed=9))
    result = fleet.simulate(personal="head.*", test=test)
    state, own = fleet.fedavg(mlp, fleet.partitions(), 2, personal=("head.weight", "head.bias"))
    losses = [
        torch.nn.functional.cross_entropy(fleet.loaded(mlp, state | head)(x), y).item()
        for head in own
    ]
    assert result.history[-1].loss == pytest.approx(np.mean(losses), rel=1e-5)


@FAMILIES
def test_int8_updates_reach_any_strategy_decoded(family):
    plain = fleet.simulate(build=normed, rounds=1, strategy=family.FedMedian())
    small = fleet.simulate(build=normed, rounds=1, strategy=family.FedMedian(), compression="int8")
    assert_close(small.state_dict, plain.state_dict, 1e-3)
    assert small.history[0].bytes_up < plain.history[0].bytes_up / 2


def test_topk_sends_in_later_rounds_what_it_left_out():
    def config(number):
        return IN_ORDER | {"lr": 0.1 if number == 1 else 0.0}

    result = fleet.simulate(rounds=10, config=config, compression="topk:0.25")
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 1)[0])


def test_a_line_per_round_and_nothing_else(capfd, tmp_path, monkeypatch):
    fleet.program()
    capfd.readouterr()
    monkeypatch.chdir(tmp_path)
    fleet.simulate(PARTS[:1], progress=True, test=PARTS[0])
    out, err = capfd.readouterr()
    assert [line[:7] for line in out.splitlines()] == ["round 1", "round 2"]
    assert "accuracy" in out
    assert (err, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"parts": []}, "is empty"),
        ({"parts": PARTS[0]}, "one data set for each client"),
        ({"parts": list(PARTS[0])}, "holds no data set; its first item is a ndarray"),
        ({"parts": dict(zip("abc", PARTS, strict=True))}, r"Pass list\(partitions.values"),
        ({"client_tests": [1, 2, 3]}, "client_tests holds no data set"),
        ({"client_tests": PARTS[:2]}, "3 partitions but 2 client_tests"),
        ({"rounds": 0}, "rounds"),
        ({"rounds": "3"}, "rounds"),
        ({"seed": None}, "seed"),
        ({"engine": "spark"}, "engine"),
        ({"workers": -1}, "workers"),
        ({"engine": "ray", "workers": 0}, "workers"),
        ({"personal": 3}, "personal is 3"),
        ({"on_round": 3}, "on_round is 3"),
        ({"dropout_rates": 30}, "holds 30, but each must be from 0 to 1"),
        ({"speeds": [1, 2]}, "each of the 3 clients"),
        ({"speeds": [1, 2, 0]}, "above 0"),
        ({"config": {"lr": "fast"}}, "'lr' is 'fast'"),
        ({"initial": {"weight": np.zeros(3)}}, "weight is unexpected"),
        ({"parts": PARTS[:1], "secagg": fedet.SecAgg()}, "needs at least 2"),
    ],
)
def test_bad_arguments_are_refused(options, text):
    with pytest.raises(fedet.FedetError, match=text):
        fleet.simulate(**options)


@pytest.mark.parametrize("name", inspect.signature(fedet.simulate).parameters)
def test_a_wrong_type_is_refused_before_any_client_is_asked(name):
    asked = []

    def note(message, context, call_next):
        asked.append(context.node_id)
        return call_next(message, context)

    good = {"program": fleet.program(), "partitions": PARTS, "workers": 0, "mods": [note]}
    for wrong in (object(), b"bytes", [object()], {"key": object()}, np.zeros((2, 2)), -1.5):
        with pytest.raises(fedet.FedetError):
            fedet.simulate(**good | {name: wrong})
        assert asked == [], wrong
