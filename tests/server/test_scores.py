"""What a run reports when metrics are undefined, clients fail, or nothing is trained."""

import numpy as np
import pytest
import torch
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from torch import nn

import fedet
from tests import fleet
from tests.fleet import IN_ORDER, assert_same, mlp

PARTS = fleet.partitions()
FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])


@FAMILIES
@pytest.mark.parametrize("undefined", [lambda: np.nan, lambda: np.inf, lambda: 1 / 0])
def test_an_undefined_metric_costs_that_metric_on_that_client(family, undefined):
    metrics = {"size": lambda _, y: undefined() if len(y) == 19 else len(y)}
    options = {"rounds": 1, "client_tests": PARTS, "strategy": family.FedAvg()}
    (record,), (plain,) = (fleet.simulate(metrics=m, **options).history for m in (metrics, None))
    assert (record.failures, record.client_loss) == ((), plain.client_loss)
    assert record.client_metrics == plain.client_metrics | {"size": (10**2 + 36**2) / 46}
    assert record.client_scores[1] == plain.client_scores[1]
    assert "'size' is undefined on 1 client(s)" in record.notes[0]
    assert "On client 1 it " in record.notes[0]


@FAMILIES
@pytest.mark.parametrize("secagg", [None, fedet.SecAgg()], ids=["plain", "secagg"])
def test_an_undefined_training_metric_does_not_cost_the_update(family, secagg):
    def add_metric(content):
        fleet.metric_record(content)["drift"] = float("nan")

    options = {"strategy": family.FedAvg(), "secagg": secagg}
    result = fleet.simulate(mods=[fleet.on_node(1, add_metric)], **options)
    assert result.history[-1].participants == (0, 1, 2)


def test_a_metric_that_stops_working_on_the_servers_data_costs_only_itself():
    calls = iter([1.0, 1.0])
    history = fleet.simulate(test=PARTS[0], metrics={"m": lambda *_: next(calls)}).history
    assert history[0].metrics["m"] == 1
    assert np.isnan(history[1].metrics["m"])
    assert history[1].loss < history[0].loss
    assert "StopIteration" in history[1].notes[0]


def test_a_metric_that_fails_everywhere_is_noted_in_the_first_round():
    result = fleet.simulate(rounds=1, client_tests=PARTS, metrics={"m": lambda *_: 1 / 0})
    assert "ZeroDivisionError" in result.history[0].notes[0]


@pytest.mark.parametrize("name", ["loss", "eval_loss", "num-examples", "accuracy"])
def test_a_metric_cannot_take_the_place_of_fedets_own(name):
    options = {"rounds": 1, "client_tests": PARTS, "test": PARTS[0]}
    with pytest.warns(fedet.FedetWarning, match="reported as"):
        (record,) = fleet.simulate(metrics={name: lambda *_: 7.0}, **options).history
    (plain,) = fleet.simulate(**options).history
    assert record.client_scores[0] == plain.client_scores[0] | {f"user_{name}": 7.0}
    assert (record.loss, record.metrics) == (plain.loss, plain.metrics | {f"user_{name}": 7.0})


@pytest.mark.parametrize(
    "strategy",
    [message.FedAvg(fraction_train=0.0), legacy.FedAvg(fraction_fit=0.0, min_fit_clients=0)],
)
def test_a_run_that_only_evaluates_returns_its_scores(tmp_path, strategy):
    result = fleet.simulate(strategy=strategy, client_tests=PARTS, run_dir=tmp_path)
    x, y = (torch.tensor(np.concatenate(part)) for part in zip(*PARTS, strict=True))
    expected = nn.functional.cross_entropy(mlp()(x), y).item()
    assert [record.client_loss for record in result.history] == pytest.approx([expected] * 2)
    assert result.history[0].notes == ()
    assert_same(result.state_dict, fleet.state_of(mlp()))
    assert len(fedet.load_run(tmp_path).history) == 2


def test_a_run_in_which_nobody_can_train_says_so_at_once_and_soon_ends():
    seen = []
    with (
        pytest.warns(fedet.FedetWarning, match=r"(?s)No client could train in round 1.*drop_last"),
        pytest.raises(fedet.FedetError, match=r"(?s)Nothing was trained in 3 round.*drop_last"),
    ):
        config, parts = {"drop-last": True}, fleet.partitions(5, 5)
        fleet.simulate(parts, rounds=100, config=config, on_round=seen.append)
    assert len(seen) == 3


def test_a_run_in_which_nobody_can_evaluate_says_so_at_once():
    wrong = [(x[:, :3], y) for x, y in PARTS]
    with pytest.warns(fedet.FedetWarning, match=r"(?s)No client could evaluate in round 1.*shape"):
        fleet.simulate(rounds=1, client_tests=wrong)


@pytest.mark.filterwarnings("error::fedet.FedetWarning")
def test_clients_that_drop_out_at_first_do_not_end_a_run():
    def busy_at_first(request, context, call_next):
        if request.content["config"]["server-round"] <= 4:
            raise fedet.DeclinedError("The device declines: it is not ready.")
        return call_next(request, context)

    result = fleet.simulate(rounds=5, mods=[busy_at_first], config=IN_ORDER)
    assert [record.updated for record in result.history] == [False] * 4 + [True]


@pytest.mark.parametrize(("loss", "recall"), [(nn.BCEWithLogitsLoss(), 1), (nn.BCELoss(), 0)])
def test_outputs_between_0_and_1_are_logits_if_the_loss_says_so(loss, recall):
    x, y = np.linspace(0.1, 0.4, 4, dtype="f")[:, None], np.ones((4, 1), "f")
    model = nn.Linear(1, 1)
    model.weight.data.fill_(1), model.bias.data.zero_()
    program = fedet.export(model, loss, (x, y), progress=False)
    options = {"metrics": {"recall": fedet.metrics.recall}, "config": {"lr": 0}, "workers": 0}
    result = fedet.simulate(program, [(x, y)], client_tests=[(x, y)], rounds=1, **options)
    assert result.history[0].metrics == {"accuracy": recall, "recall": recall}
