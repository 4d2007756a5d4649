"""Each stock strategy gives, under fedet, what it gives on its own with PyTorch clients."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import strategy as message

import fedet
from fedet.simulation.grid import LocalGrid
from fedet.wire.arrays import from_record
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, mlp, normed

PARTS = fleet.partitions(10, 19, 36, 12, 26)
OPTIONS = {
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.7, "server_learning_rate": 0.8},
    "FedAdam": {"eta": 0.05, "tau": 1e-2},
    "FedYogi": {"eta": 0.05, "tau": 1e-2},
    "FedAdagrad": {"eta": 0.05, "tau": 1e-2},
    "FedMedian": {},
    "FedTrimmedAvg": {"beta": 0.2},
    "Krum": {},
}
FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])


def build(family, name, model=mlp, **options):
    if family is legacy:
        arrays = list(fleet.state_of(model()).values())
        options["initial_parameters"] = ndarrays_to_parameters(arrays)
    return getattr(family, name)(**OPTIONS.get(name, {}), **options)


def with_pytorch_alone(family, strategy, rounds):
    grid = LocalGrid.serving(fleet.pytorch_app(mlp, PARTS, legacy=family is legacy), len(PARTS))
    if family is message:
        return from_record(strategy.start(grid, ArrayRecord(mlp().state_dict()), rounds).arrays)
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(rounds), strategy)
    DefaultWorkflow()(grid, context)
    arrays = from_record(context.state["parameters"]).values()
    return dict(zip(mlp().state_dict(), arrays, strict=True))


@FAMILIES
@pytest.mark.parametrize("name", OPTIONS)
def test_a_strategy_gives_its_own_result(family, name):
    result = fleet.simulate(PARTS, rounds=3, strategy=build(family, name), client_tests=PARTS)
    expected = with_pytorch_alone(family, build(family, name, fraction_evaluate=0.0), 3)
    assert_close(result.state_dict, expected)
    assert all(record.updated and not record.failures for record in result.history)


@FAMILIES
def test_fedprox(family):
    result = fleet.simulate(strategy=family.FedProx(proximal_mu=1.5))
    assert_close(result.state_dict, fleet.fedavg(mlp, fleet.partitions(), 2, mu=1.5)[0])


def test_qfedavg_finds_the_training_loss():
    result = fleet.simulate(strategy=message.QFedAvg(client_learning_rate=0.1), test=PARTS[0])
    assert result.history[1].loss < result.history[0].loss


@FAMILIES
def test_a_mixed_fleet_from_a_whole_state_dict(federation, family):
    parts = fleet.partitions()
    ours, theirs = (
        fleet.app(build=normed),
        fleet.pytorch_app(normed, parts, legacy=family is legacy),
    )
    fed = federation(
        fleet.mixed(theirs, ours, ours),
        fleet.program(normed),
        strategy=build(family, "FedAvg", normed),
        initial=None if family is legacy else normed().state_dict(),
        config=IN_ORDER,
    )
    rounds = [fed.run_round(), fed.run_round()]
    assert [record.participants for record in rounds] == [(0, 1, 2)] * 2
    assert_close(fed.state_dict(), fleet.fedavg(normed, parts, 2)[0])
    assert fed.state_dict()["bn.num_batches_tracked"] == 8


@FAMILIES
@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"])
def test_a_server_optimiser_steps_on_parameters_and_averages_buffers(federation, family, name):
    strategy = build(family, name, normed)
    initial = None if family is legacy else normed().state_dict()
    fed = federation(
        fleet.app(build=normed), fleet.program(normed), strategy=strategy, initial=initial
    )
    for _ in range(2):
        record = fed.run_round()
        mean = {
            key: array + np.average([u[key] for u in record.updates.values()], 0, (10, 19, 36))
            for key, array in record.before.items()
        }
        assert_close({key: record.after[key] for key in mean if "running" in key}, mean)
        assert record.after["bn.num_batches_tracked"] == np.rint(mean["bn.num_batches_tracked"])
        assert np.abs(record.after["head.weight"] - mean["head.weight"]).max() > 1e-4


@FAMILIES
def test_a_subclasses_own_result_stands_but_its_statistics_are_averaged(family):
    class Own(family.FedAdam):
        def aggregate_fit(self, *args):
            return super().aggregate_fit(*args)

        def aggregate_train(self, *args):
            return super().aggregate_train(*args)

    strategy = build(family, "FedAdam", normed)
    strategy.__class__, strategy.eta = Own, 5.0
    result = fleet.simulate(build=normed, strategy=strategy, rounds=1, test=PARTS[0])
    expected = fleet.fedavg(normed, fleet.partitions(), 1)[0]
    assert_close({"bn.running_var": result.state_dict["bn.running_var"]}, expected)
    assert all(record.updated and np.isfinite(record.loss) for record in result.history)


def test_legacy_fedavgm_needs_no_initial_parameters_and_survives_an_empty_first_round(federation):
    strategy = legacy.FedAvgM(server_momentum=0.9)
    fed = federation(fleet.app(), fleet.program(), strategy=strategy, config=IN_ORDER)
    for client in range(3):
        fed.fail(client, "drop", round=1)
    assert not fed.run_round().updated
    assert_close(fed.run_round().after, fleet.fedavg(mlp, fleet.partitions(), 1)[0])


def test_a_strategy_left_with_too_few_replies_skips_the_round(federation):
    fed = federation(fleet.app(), fleet.program(), strategy=legacy.Bulyan(to_keep=0))
    fed.fail(0, "drop", round=1)
    assert "Bulyan could not aggregate" in fed.run_round().notes[0]
    assert fed.run_round().updated


def test_a_strategys_own_record_names_and_weight_key():
    strategy = message.FedAvg(arrayrecord_key="w", configrecord_key="c")
    assert_close(fleet.simulate(strategy=strategy).state_dict, fleet.simulate().state_dict)
    with pytest.warns(fedet.FedetWarning), pytest.raises(fedet.FedetError, match="rows is None"):
        fleet.simulate(strategy=message.FedAvg(weighted_by_key="rows"))


def test_a_weight_that_clients_report_need_not_be_their_count(federation):
    strategy = message.FedAvg(weighted_by_key="trust")
    mods = [
        fleet.on_node(node, lambda reply, trust=trust: reply["metrics"].update(trust=trust))
        for node, trust in enumerate((0.75, 0.25, -1.0))
    ]
    record = federation(fleet.app(mods=mods), fleet.program(), strategy=strategy).run_round()
    first, second = record.updates.values()
    expected = {n: a + 0.75 * first[n] + 0.25 * second[n] for n, a in record.before.items()}
    assert_close(record.after, expected)
    assert record.num_examples == 29
    assert "trust is -1.0" in record.failures[0].reason


@FAMILIES
@pytest.mark.parametrize("name", ["FedMedian", "FedTrimmedAvg"])
def test_top_k_is_refused_where_it_would_be_trimmed_away(family, name):
    with pytest.raises(fedet.ConfigError, match=f"{name} would discard"):
        fleet.simulate(strategy=build(family, name), compression="topk")
    assert fleet.simulate(strategy=build(family, name), compression="int8").history[-1].updated


def test_a_legacy_strategys_own_evaluation_is_recorded():
    strategy = legacy.FedAvg(evaluate_fn=lambda number, arrays, _: (number, {"n": len(arrays)}))
    record = fleet.simulate(strategy=strategy).history[-1]
    assert (record.loss, record.metrics) == (2, {"n": 4})


@FAMILIES
@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam"])
def test_a_used_server_optimiser_is_refused(family, name):
    strategy = build(family, name)
    fleet.simulate(strategy=strategy)
    with pytest.raises(fedet.ConfigError, match="already run"):
        fleet.simulate(strategy=strategy)


@pytest.mark.parametrize(
    ("strategy", "text"),
    [
        (message.FedAvg, "instance of a Flower strategy"),
        (message.FedAvg(min_train_nodes=4), "min_train_nodes=4 needs 4 clients, but there are 3"),
        (message.FedAvg(fraction_train=2.0), "fraction_train"),
        (legacy.FedAvg(min_available_clients=9), "min_available_clients"),
        (message.FedXgbBagging(), "trees"),
        (legacy.QFedAvg(), "evaluate_fn"),
    ],
)
def test_a_strategy_that_cannot_run_is_refused(strategy, text):
    with pytest.raises(fedet.ConfigError, match=text):
        fleet.simulate(strategy=strategy)
