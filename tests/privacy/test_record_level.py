"""Record-level DP in a federation: what is charged, what is noised, and what leaves a client."""

import functools
import math

import dp_accounting
import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, RecordDict
from torch import nn

import fedet
from fedet import RecordDP
from fedet.algorithms import Ditto, FedBuff, FedNova, Scaffold
from fedet.report import render
from tests import fleet
from tests.privacy.test_secagg import plain_requests

PRIVATE = RecordDP(clipping_norm=0.5, noise_multiplier=1.5)
PARTS = fleet.partitions(16, 40)
ROWS, WIDTH = 40, 4000


@functools.cache
def program():
    example = tuple(map(torch.tensor, fleet.examples(fleet.BATCH)))
    return fedet.export(fleet.mlp(), nn.CrossEntropyLoss(), example, per_example=True)


@functools.cache
def counter():
    """An example's gradient is its input, so with rows of an identity it shows who was drawn."""
    model, example = nn.Linear(WIDTH, 1, bias=False), (torch.eye(8, WIDTH), torch.ones(8, 1))
    nn.init.zeros_(model.weight)
    return fedet.export(model, lambda out, y: (out * y).mean(), example, per_example=True)


def simulate(parts=PARTS, build=program, **options):
    options = {"rounds": 3, "progress": False, "workers": 0, "record_dp": PRIVATE} | options
    return fedet.simulate(build(), parts, **options)


def app(parts=PARTS, client=fedet.ExecuTorchClient, **options):
    def client_fn(context):
        return client(program(), parts[context.node_id], parts[context.node_id])

    return fedet.client_app(client_fn, **{"record_dp": PRIVATE} | options)


def request(**config):
    return RecordDict({"arrays": fedet.initial_arrays(program()), "config": ConfigRecord(config)})


def true_epsilon(*series):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for noise, rate, count in series:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, count)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=2e-3)


def gradient_sums(federation, record_dp, rounds):
    """What the server gets of each round's one step, as a sum over the batch. The seed is fixed."""
    data = 100 * np.eye(ROWS, WIDTH, dtype=np.float32), np.ones((ROWS, 1), np.float32)
    client = fedet.client_app(
        lambda _: fedet.ExecuTorchClient(counter(), data), record_dp=record_dp
    )
    config = {"lr": 1.0, "local-steps": 1, "seed": 0, "server-round": 1}
    fed = federation(client, counter(), clients=1, config=config, rounds=rounds)
    records = [fed.run_round() for _ in range(rounds)]
    sums = np.array([-8 * record.updates[0]["weight"].ravel() for record in records])
    return sums, records[-1].client_epsilons[0]


def test_the_reported_epsilon_is_that_of_the_measured_sensitivity_rate_and_noise(federation):
    sums, epsilon = gradient_sums(federation, RecordDP(clipping_norm=0.5, noise_multiplier=0), 50)
    drawn = sums[:, :ROWS] > 0.25
    assert (sums[:, :ROWS][drawn] == pytest.approx(0.5, abs=1e-4), epsilon) == (True, math.inf)
    assert drawn.mean() == pytest.approx(8 / ROWS, abs=0.045)
    assert drawn.sum(axis=1).std() == pytest.approx(math.sqrt(ROWS * 0.2 * 0.8), rel=0.5)
    sums, epsilon = gradient_sums(federation, PRIVATE, 10)
    noise = sums[:, ROWS:]
    assert noise.std() / 0.5 == pytest.approx(1.5, rel=0.02)
    assert np.abs(np.corrcoef(noise) - np.eye(10)).max() < 0.1
    assert epsilon == true_epsilon((1.5, 0.2, 10))


def test_a_target_is_met_by_the_noise_that_is_really_added(federation):
    sums, epsilon = gradient_sums(federation, RecordDP(clipping_norm=0.5, target_epsilon=2), 10)
    assert 1.99 < epsilon <= 2
    measured = true_epsilon((sums[:, ROWS:].std() / 0.5, 0.2, 10)).expected
    assert measured == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({}, 3),
        ({"secagg": fedet.SecAgg()}, 3),
        ({"compression": "topk:0.5"}, 3),
        ({"algorithm": Scaffold()}, 3),
        ({"algorithm": FedNova()}, 3),
        ({"algorithm": Ditto()}, 6),
        ({"personal": "head.*"}, 3),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_clients_steps_add_up(options, fits):
    result = simulate(**options)
    assert not any(record.failures or record.train_loss for record in result.history)
    expected = {0: true_epsilon((1.5, 0.5, 2 * fits)), 1: true_epsilon((1.5, 0.2, 5 * fits))}
    assert result.client_epsilons == expected == result.client_frame()["epsilon"].to_dict()


def test_the_seed_decides_no_augmentation():
    draws = []

    class Augmented:
        def __len__(self):
            return 8  # One batch, so each example is drawn.

        def __getitem__(self, index):
            draws.append(np.random.random())
            return PARTS[0][0][index], PARTS[0][1][index]

    simulate([Augmented()], rounds=1)
    first, draws[:] = set(draws), []
    simulate([Augmented()], rounds=1)
    assert len(set(draws) - first) >= 8


def test_asynchronous_rounds_report_it_too():
    result = simulate(strategy=FedBuff(buffer=2, concurrency=2))
    updates = sum(record.participants.count(0) for record in result.history)
    assert result.client_epsilons[0] == true_epsilon((1.5, 0.5, 2 * updates))


def test_local_dp_adds_up_in_the_same_ledger():
    local = fedet.LocalDP(clipping_norm=1.0, epsilon=1.0)
    history = simulate(record_dp=None, local_dp=local).history
    assert history[0].client_epsilons[0] == pytest.approx(1)
    assert history[2].client_epsilons[0] == true_epsilon((local.stddev / 2, 1, 3))
    both = simulate(local_dp=local).client_epsilons[0]
    assert both == true_epsilon((local.stddev / 2, 1, 3), (1.5, 0.5, 6))


def test_a_resumed_run_keeps_the_ledgers_and_the_report_shows_them(tmp_path):
    simulate(rounds=2, run_dir=tmp_path)
    with pytest.raises(fedet.ConfigError, match="record_dp"):
        simulate(run_dir=tmp_path, resume=True, record_dp=None)
    spent = simulate(run_dir=tmp_path, resume=True).client_epsilons
    assert spent[0] == true_epsilon((1.5, 0.5, 6))
    run = fedet.load_run(tmp_path)
    assert (run.client_epsilons, f"{spent[0]:.4f}" in render({"run": run})) == (spent, True)


def test_an_infinite_epsilon_survives_the_history(tmp_path):
    simulate(rounds=1, run_dir=tmp_path, record_dp=RecordDP(clipping_norm=1, noise_multiplier=0))
    assert fedet.load_run(tmp_path).client_epsilons == {0: math.inf, 1: math.inf}


def test_a_client_that_also_sent_an_uncounted_update_has_no_finite_epsilon(federation):
    apps = iter([app(record_dp=None), app()])
    fed = federation(lambda *args: next(apps)(*args), program(), clients=1)
    history = fed.run_round(), fed.run_round()
    assert fedet.RunResult(state_dict={}, history=history).client_epsilons == {0: math.inf}


def test_nor_has_a_node_that_lost_its_ledger_in_a_restart(federation):
    client = app()

    def forgetful(message, context):
        context.state.clear()
        return client(message, context)

    fed = federation(forgetful, program(), clients=1)
    history = fed.run_round(), fed.run_round()
    assert fedet.RunResult(state_dict={}, history=history).client_epsilons == {0: math.inf}


def test_a_target_holds_when_the_rounds_differ():
    private = RecordDP(clipping_norm=0.5, target_epsilon=3)
    result = simulate(rounds=4, record_dp=private, config=lambda number: {"local-epochs": number})
    assert [record.failures for record in result.history] == [()] * 4
    assert all(2.7 < epsilon <= 3 for epsilon in result.client_epsilons.values())


@pytest.mark.filterwarnings("ignore:No client could")
def test_a_server_that_goes_on_gets_no_more_than_the_target(federation):
    private = RecordDP(clipping_norm=0.5, target_epsilon=3, rounds=2)
    fed = federation(app(record_dp=private), program(), clients=1)
    records = [fed.run_round() for _ in range(3)]
    assert 2.99 < records[1].client_epsilons[0] <= 3
    assert "too little of its target_epsilon" in records[2].failures[0].reason


def test_a_target_needs_to_know_the_rounds():
    client = app(record_dp=RecordDP(clipping_norm=0.5, target_epsilon=3))
    assert "rounds=" in fleet.ask(client, request()).error.reason


def test_all_but_the_arrays_is_the_same_for_other_data():
    def figures(seed, content):
        reply = fleet.ask(app([fleet.examples(40, seed)]), content).content
        return {k: dict(r) for k, r in reply.items() if k not in reply.array_records}

    for index in (0, 2):
        assert figures(1, plain_requests()[index][0]) == figures(2, plain_requests()[index][0])
    assert figures(1, request())["metrics"] == {"num-examples": 40}


def test_no_score_and_no_other_array_leaves():
    assert "no noise would protect a score" in fleet.ask(app(), request(), "evaluate").error.reason
    assert "requires DP" in fleet.ask(app(), *plain_requests()[3]).error.reason


@pytest.mark.parametrize(
    "use",
    [
        lambda client: client.gradients(),
        lambda client: client.evaluate(),
        lambda client: client.predict(client.data.arrays()[0]),
        lambda client: client.train_data.arrays(),
        lambda client: client.fit(client.data.map(lambda x, y: (x - x.mean(0), y))),
        lambda client: client.fit(record_dp=None),
    ],
)
def test_an_algorithm_reads_the_data_only_through_dp_sgd(use):
    class Curious(fedet.Algorithm):
        def train(self, client):
            use(client)

    client = app(client=functools.partial(fedet.ExecuTorchClient, algorithm=Curious()))
    assert "ε would not cover" in fleet.ask(client, request()).error.reason


def test_a_client_with_its_own_fit_is_refused():
    class Own(fedet.ExecuTorchClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    assert "has its own fit" in fleet.ask(app(client=Own), request()).error.reason


def test_what_cannot_work_is_refused_at_the_start():
    with pytest.raises(fedet.ConfigError, match="per_example=True"):
        simulate(build=fleet.program)
    with pytest.raises(fedet.ConfigError, match="report no scores"):
        simulate(client_tests=PARTS)
    with pytest.raises(fedet.ConfigError, match=r"must be a fedet\.RecordDP"):
        app(record_dp={"clipping_norm": 1})
    with pytest.raises(fedet.ConfigError, match="cannot be added"):
        simulate(2, client_app=app())
