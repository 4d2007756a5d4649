import math

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import FitIns, GetParametersIns, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as message

import fedet
from fedet.simulation.grid import LocalGrid
from fedet.wire.arrays import from_record
from fedet.wire.flower import recorddict_compat
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp, normed

PARTS = fleet.partitions(10, 19, 36, 12)
SECAGG = fedet.SecAgg()


def constant_app(counts, values):
    """Clients that report any count without training on that many examples."""

    class Constant(fedet.ExecuTorchClient):
        def fit(self, parameters, config):
            index = self.index
            return [array + values[index] for array in parameters], counts[index], {}

    def client_fn(context):
        client = Constant(fleet.program())
        client.index = context.node_id
        return client

    return fedet.client_app(client_fn, require_secagg=True)


@pytest.mark.parametrize("counts", [(10, 10, 11), (10, 700, 50_000), (50_000,) * 3])
def test_the_mean_is_fedavgs_within_the_stated_error(federation, counts):
    values = (-7.0, 0.123, 7.0)
    record = federation(constant_app(counts, values), fleet.program(), secagg=SECAGG).run_round()
    shift = np.average(values, weights=counts)
    bound = SECAGG.error_bound(np.mean(counts))
    assert bound < 1e-4
    float32_step = 2**-21
    expected = {name: array + shift for name, array in record.before.items()}
    assert_close(record.after, expected, bound + float32_step)
    assert (record.participants, record.updates) == ((0, 1, 2), {})


def test_a_client_that_would_be_clipped_drops_out_and_says_so(federation):
    app = constant_app((100, 100, 50_000), (1.0, 3.0, 20.0))
    record = federation(app, fleet.program(), secagg=SECAGG).run_round()
    assert "would clip" in record.failures[0].reason
    assert_close(record.after, {name: array + 2 for name, array in record.before.items()})


@pytest.mark.parametrize("fault", ["offline", "drop", "nan", "wrong-shape", "no-data"])
def test_a_dropout_leaves_the_mean_of_the_others(federation, fault):
    fed = federation(
        fleet.app(require_secagg=True), fleet.program(), secagg=SECAGG, config=IN_ORDER
    )
    fed.fail(2, fault)
    record = fed.run_round()
    assert ([failure.client for failure in record.failures], record.participants) == ([2], (0, 1))
    assert_close(record.after, fleet.fedavg(mlp, PARTS[:2], 1)[0], 1e-4)


def test_a_sparse_graph_with_dropouts_at_two_steps(federation):
    parts = fleet.partitions(*range(10, 19))
    secagg = fedet.SecAgg(shares=4, threshold=3)
    fed = federation(fleet.app(parts), fleet.program(), clients=9, secagg=secagg, config=IN_ORDER)
    fed.fail(7, "offline")
    fed.fail(8, "drop")
    assert_close(fed.run_round().after, fleet.fedavg(mlp, parts[:7], 1)[0], 1e-4)


def test_too_many_dropouts_leave_the_model(federation):
    fed = federation(fleet.app(), fleet.program(), secagg=SECAGG)
    fed.fail(0, "drop")
    fed.fail(1, "crash")
    record = fed.run_round()
    assert_same(record.after, record.before)
    assert "too few" in record.notes[0]


def test_a_mixed_fleet_with_counters_under_a_legacy_strategy(federation):
    theirs = fleet.pytorch_app(normed, PARTS, legacy=True, mods=[secaggplus_mod])
    fed = federation(
        fleet.mixed(theirs, fleet.app(PARTS, normed, mods=[secaggplus_mod])),
        fleet.program(normed),
        clients=2,
        strategy=legacy.FedAvg(),
        initial=normed().state_dict(),
        secagg=fedet.SecAgg(max_examples=64, flower_masks=True),
        config=IN_ORDER,
    )
    after = fed.run_round().after
    assert_close(after, fleet.fedavg(normed, PARTS[:2], 1)[0])
    assert after["bn.num_batches_tracked"] == 0


def test_counters_and_frozen_entries_need_not_fit_the_range(federation):
    initial = fleet.state_of(normed())
    initial |= {"bn.num_batches_tracked": np.array(5000), "frozen.bias": np.full(4, -np.inf)}
    fed = federation(
        fleet.app(build=normed),
        fleet.program(normed),
        initial=initial,
        secagg=fedet.SecAgg(max_examples=64),
        config=IN_ORDER,
    )
    record = fed.run_round()
    assert (record.failures, record.after["bn.num_batches_tracked"]) == ((), 5000)
    assert_close(record.after, fleet.fedavg(normed, PARTS[:3], 1)[0])


def test_under_flowers_own_workflow():
    arrays = fedet.initial_arrays(fleet.program())
    strategy = legacy.FedAvg(
        initial_parameters=ndarrays_to_parameters(arrays.to_numpy_ndarrays()),
        on_fit_config_fn=lambda _: IN_ORDER,
    )
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(1), strategy)
    workflow = DefaultWorkflow(SecAggPlusWorkflow(1.0, 2, max_weight=64.0))
    workflow(LocalGrid.serving(fleet.app(mods=[secaggplus_mod]), 2), context)
    state = dict(zip(arrays, from_record(context.state["parameters"]).values(), strict=True))
    assert_close(state, fleet.fedavg(mlp, PARTS[:2], 1)[0], 1e-4)


def test_with_central_dp_the_clients_clip_and_weigh_the_same():
    strategy = fedet.central_dp(
        clients=2, noise_multiplier=1e-6, clipping_norm=0.01, clip_on_clients=True
    )
    secure = fleet.simulate(PARTS[:2], rounds=1, strategy=strategy, secagg=SECAGG)
    plain = fedet.central_dp(clients=2, noise_multiplier=1e-6, clipping_norm=0.01)
    assert_close(secure.state_dict, fleet.simulate(PARTS[:2], rounds=1, strategy=plain).state_dict)
    assert secure.epsilon > 0


def test_a_mean_that_shows_an_unclipped_update_is_not_released(federation):
    wrapper = legacy.DifferentialPrivacyClientSideFixedClipping(legacy.FedAvg(), 0.0, 1e-3, 2)
    theirs = fleet.pytorch_app(mlp, PARTS, legacy=True, mods=[secaggplus_mod])
    app = fleet.mixed(theirs, fleet.app())
    record = federation(
        app, fleet.program(), clients=2, strategy=wrapper, secagg=fedet.SecAgg(flower_masks=True)
    ).run_round()
    assert_same(record.after, record.before)
    assert "a client did not clip" in record.notes[0]


def plain_requests():
    arrays = fedet.initial_arrays(fleet.program())
    fit = FitIns(ndarrays_to_parameters(arrays.to_numpy_ndarrays()), {})
    return [
        (RecordDict({"arrays": arrays, "config": ConfigRecord()}), "train"),
        (RecordDict({"arrays": arrays}), "train.default"),
        (recorddict_compat.fitins_to_recorddict(fit, True), "train"),
        (recorddict_compat.getparametersins_to_recorddict(GetParametersIns({})), "get_parameters"),
        (RecordDict(), "query"),
    ]


@pytest.mark.parametrize("options", [{"require_secagg": True}, {"mods": [secaggplus_mod]}])
def test_a_client_that_requires_it_returns_weights_in_no_other_way(options):
    app = fleet.app(**options)

    @app.query()
    def _(request, context):
        return Message(RecordDict({"w": fedet.initial_arrays(fleet.program())}), reply_to=request)

    for content, kind in plain_requests():
        assert "requires SecAgg+" in fleet.ask(app, content, kind).error.reason


def test_no_other_spelling_of_train_gets_round_the_masking():
    content, _ = plain_requests()[2]
    content["secaggplus_configs"] = ConfigRecord({"stage": "collect_masked_vectors"})
    reply = fleet.ask(fleet.app(require_secagg=True), content, "train.default")
    assert "expect setup stage" in reply.error.reason


@pytest.mark.parametrize(
    ("step", "text"),
    [
        ({"stage": "setup", "threshold": 1}, "alone"),
        (
            {"stage": "setup", "threshold": 2, "sample_num": 9, "target_range": 8, "mod_range": 64},
            "overflow",
        ),
        ({"stage": "unmask", "active_nids": [0, 1], "dead_nids": [1]}, "both secrets"),
    ],
)
def test_a_client_refuses_unsafe_terms(step, text):
    content = RecordDict({"secaggplus_configs": ConfigRecord(step)})
    assert text in fleet.ask(fleet.app(), content).error.reason


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": legacy.Krum()},
        {"strategy": message.FedMedian()},
        {"strategy": message.FedTrimmedAvg()},
        {"strategy": legacy.DifferentialPrivacyServerSideFixedClipping(legacy.FedAvg(), 1, 1, 3)},
        {"strategy": legacy.DifferentialPrivacyClientSideFixedClipping(legacy.Krum(), 1, 1, 3)},
        {"compression": "int8"},
    ],
)
def test_what_cannot_work_is_refused_at_the_start(options):
    with pytest.raises(fedet.ConfigError, match=r"SecAgg|only for a mean"):
        fedet.server_app(fleet.program(), secagg=SECAGG, **options)


@pytest.mark.parametrize(
    ("settings", "strategy", "text"),
    [
        ({"threshold": 4}, None, "round of 3"),
        ({"shares": 9}, None, "round of 3"),
        ({}, message.FedAvg(fraction_train=0.1, min_train_nodes=1), "round of 1"),
    ],
)
def test_a_round_too_small_for_the_threshold_is_refused(settings, strategy, text):
    with pytest.raises(fedet.ConfigError, match=text):
        fleet.simulate(secagg=fedet.SecAgg(**settings), strategy=strategy)


@pytest.mark.parametrize("settings", [{}, {"threshold": 4}, {"shares": 5}, {"shares": 7}])
def test_the_fewest_clients_are_enough(settings):
    secagg = fedet.SecAgg(**settings)
    parts = fleet.partitions(*[10] * secagg.min_clients)
    assert fleet.simulate(parts, rounds=1, secagg=secagg).history[0].updated


@pytest.mark.parametrize(
    "options",
    [
        {"shares": 2},
        {"shares": 3.0},
        {"threshold": 1},
        {"threshold": 1.5},
        {"threshold": 5, "shares": 5},
        {"max_value": 0},
        {"max_examples": 0.5},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(fedet.ConfigError, match=next(iter(options))):
        fedet.SecAgg(**options)


@pytest.mark.parametrize("clients", [120, 200, 2000])
@pytest.mark.parametrize("options", [{}, {"threshold": 0.5, "corrupt": 0.05, "dropouts": 0.2}])
def test_the_default_neighbours_meet_the_conditions_of_bell_et_al(clients, options):
    def chance(marked, least):
        ways = (
            math.comb(marked, hits) * math.comb(clients - 1 - marked, neighbours - hits)
            for hits in range(least, neighbours + 1)
        )
        return sum(ways) / math.comb(clients - 1, neighbours)

    secagg = fedet.SecAgg(**options)
    shares, threshold = secagg.sizes(clients)
    neighbours, cut = shares - 1, (secagg.corrupt + secagg.dropouts) ** (shares // 2)
    assert chance(round(secagg.corrupt * clients), threshold) + cut < 2**-40 / clients
    assert chance(round(secagg.dropouts * clients), shares - threshold) < 2**-20 / clients
    # Making the shares takes their number times the threshold, and all else is linear in them.
    assert math.prod(secagg.sizes(2000)) < 1.5 * math.prod(secagg.sizes(200))
