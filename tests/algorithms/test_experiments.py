"""What an experiment needs beside its algorithm: weights, draws, kept state and saved results."""

import numpy as np
import pytest
import torch
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from torch import nn

import fedet
from examples.feddyn import FedDyn
from fedet import optim
from fedet.algorithms import Ditto, FedBuff
from tests import fleet
from tests.algorithms.test_papers import as_state, vector
from tests.fleet import BATCH, IN_ORDER, assert_close, assert_same, mlp

PARTS = fleet.partitions()
SERVERS = pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": legacy.FedAvg()},
        {"secagg": fedet.SecAgg(max_examples=64)},
        {"secagg": fedet.SecAgg(max_examples=64, flower_masks=True)},
        {"strategy": FedBuff(buffer=3, concurrency=3)},
        {
            "strategy": type(
                "Own",
                (message.FedAvg,),
                {"aggregate_train": lambda self, *a: message.FedAvg.aggregate_train(self, *a)},
            )()
        },
    ],
    ids=["message", "legacy", "secagg", "flower's masks", "fedbuff", "own aggregation"],
)


def algorithm(**methods):
    return type("Own", (fedet.Algorithm,), methods)()


def mean_of_clients(weights):
    states = [fleet.train(mlp(), part) for part in PARTS]
    return {n: np.average([s[n] for s in states], axis=0, weights=weights) for n in states[0]}


def epoch(model, optimizer, data, penalty=lambda: 0):
    for x, y in zip(*(torch.tensor(each).split(BATCH) for each in data), strict=True):
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(x), y) + penalty()).backward()
        optimizer.step()


@SERVERS
def test_uniform_weighting_is_the_mean_over_clients(options):
    result = fleet.simulate(rounds=1, weighting="uniform", **options)
    assert_close(result.state_dict, mean_of_clients([1, 1, 1]))
    assert result.history[0].num_examples == 65


@SERVERS
def test_an_algorithm_sets_its_clients_weights(options):
    def train(self, client):
        client.fit()
        client.weight = weights[client.id]

    own, weights = algorithm(train=train), [0.25, 2.5, 1]
    if getattr(options.get("secagg"), "flower_masks", False):
        with pytest.raises(fedet.FedetError, match="only whole weights"):
            fleet.simulate(rounds=1, algorithm=own, **options)
        weights = [1, 10, 4]
    result = fleet.simulate(rounds=1, algorithm=own, **options)
    assert_close(result.state_dict, mean_of_clients([0.25, 2.5, 1]))


@pytest.mark.parametrize("secagg", [None, fedet.SecAgg()])
def test_a_weight_that_would_have_no_effect_is_refused(secagg):
    own = algorithm(train=lambda self, client: setattr(client, "weight", 2))
    with pytest.raises(fedet.FedetError, match="weigh the same"):
        fleet.simulate(rounds=1, algorithm=own, weighting="uniform", secagg=secagg)


def test_evaluate_every_scores_those_rounds_and_the_last():
    options = {"rounds": 5, "test": PARTS[0], "client_tests": PARTS, "keep_best": "loss"}
    every, some = (fleet.simulate(evaluate_every=n, **options) for n in (1, 2))
    assert [(r.round, r.loss, r.client_loss) for r in some.history if r.loss or r.client_loss] == [
        (r.round, r.loss, r.client_loss) for r in every.history if r.round in (2, 4, 5)
    ]
    assert some.best.round == 5


def test_draws_follow_the_seed_the_round_and_the_client(tmp_path):
    def train(self, client):
        client.sums["draws"] = np.eye(3)[client.id] * client.rng.random()

    def update(self, server):
        server.state[f"round {server.round}"] = server.sums["draws"]

    def draws(**options):
        result = fleet.simulate(algorithm=algorithm(train=train, update=update), **options)
        return np.ravel(list(result.server_state.values())).tolist()

    draws(rounds=1, run_dir=tmp_path)
    assert draws() == draws(run_dir=tmp_path, resume=True) == draws(secagg=fedet.SecAgg())
    assert len({*draws(), *draws(seed=1)}) == 12


def test_sums_never_leave_under_dp():
    own = algorithm(train=lambda self, client: client.sums.update(rows=len(client.data)))
    strategy = fedet.central_dp(clients=3, clipping_norm=1.0, noise_multiplier=1.0)
    with pytest.raises(fedet.FedetError, match="neither under DP"):
        fleet.simulate(rounds=1, algorithm=own, strategy=strategy)


@pytest.mark.parametrize("frozen", [False, True], ids=["in the program", "in NumPy"])
@pytest.mark.parametrize(
    ("theirs", "options"),
    [(torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}), (torch.optim.AdamW, {})],
)
def test_an_optimisers_state_goes_from_round_to_round(theirs, options, frozen):
    options = options | {"lr": 0.02, "weight_decay": 0.1}

    def train(self, client):
        client.fit(
            optimizer=theirs.__name__.lower(),
            optimizer_state=client.state.setdefault("optimizer", {}),
            transform=optim.freeze("body.*") if frozen else None,
            **options,
        )

    models, state = [mlp() for _ in PARTS], mlp().state_dict()
    optimizers = [theirs((m.head if frozen else m).parameters(), **options) for m in models]
    for _ in range(3):
        for model, optimizer, part in zip(models, optimizers, PARTS, strict=True):
            model.load_state_dict(state)
            epoch(model, optimizer, part)
        state = {name: sum(m.state_dict()[name] for m in models) / 3 for name in state}
    result = fleet.simulate(rounds=3, algorithm=algorithm(train=train), weighting="uniform")
    assert_close(result.state_dict, state)


def test_a_fit_that_fails_leaves_the_optimisers_state():
    trainer, state = fedet.Trainer(fleet.program()), {}
    trainer.fit(PARTS[2], optimizer="adam", optimizer_state=state)
    before = {name: array.copy() for name, array in state.items()}
    with pytest.raises(ZeroDivisionError):
        trainer.fit(PARTS[2], optimizer="adam", optimizer_state=state, should_stop=lambda: 1 / 0)
    with pytest.raises(fedet.ConfigError, match="another optimiser"):
        trainer.fit(PARTS[2], momentum=0.9, optimizer_state=state)
    assert_same(state, before)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_feddyn_is_algorithm_1_of_its_paper(fraction):
    parts, alpha = fleet.partitions(10, 19, 36, 12), 0.3
    strategy = message.FedAvg(fraction_train=fraction)
    result = fleet.simulate(parts, rounds=4, algorithm=FedDyn(alpha), strategy=strategy)
    theta = vector(mlp())
    h, gradients = torch.zeros_like(theta), [torch.zeros_like(theta) for _ in parts]
    for record in result.history:
        ends = []
        for k in record.participants:
            model = fleet.loaded(mlp, as_state(theta))

            def penalty(model=model, gradient=gradients[k], start=theta):
                own = nn.utils.parameters_to_vector(model.parameters())
                return -gradient @ own + alpha / 2 * (own - start).square().sum()

            epoch(model, torch.optim.SGD(model.parameters(), IN_ORDER["lr"]), parts[k], penalty)
            ends.append(vector(model))
            gradients[k] = gradients[k] - alpha * (ends[-1] - theta)
        h = h - alpha / len(parts) * sum(end - theta for end in ends)
        theta = sum(ends) / len(ends) - h / alpha
    assert_close(result.state_dict, as_state(theta))
    assert_close(result.server_state["h"], as_state(h))


def test_saved_runs_make_one_frame_with_the_settings_that_differ(tmp_path):
    runs = {
        "a": {"config": {"lr": 0.1}, "algorithm": Ditto(lam=0.1)},
        "b": {"config": {"lr": 0.2}, "algorithm": Ditto(lam=0.5), "seed": 1},
    }
    losses = [
        record.loss
        for name, options in runs.items()
        for record in fleet.simulate(test=PARTS[0], run_dir=tmp_path / name, **options).history
    ]
    (tmp_path / "notes.txt").touch()
    frame = fedet.load_runs(tmp_path / "*").to_frame()
    assert frame.loc[:, :"round"].to_dict("list") == {
        "run": [str(tmp_path / name) for name in "aabb"],
        "algorithm.lam": [0.1, 0.1, 0.5, 0.5],
        "seed": [0, 0, 1, 1],
        "lr": [0.1, 0.1, 0.2, 0.2],
        "round": [1, 2, 1, 2],
    }
    assert frame["loss"].tolist() == losses
    assert list(fedet.load_runs(tmp_path / "a").to_frame())[:2] == ["run", "round"]
    with pytest.raises(fedet.ConfigError, match="No folder"):
        fedet.load_runs(tmp_path / "c*")
