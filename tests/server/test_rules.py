"""Each stock strategy against its paper, on a BatchNorm model whose data is far from zero."""

import functools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from torch import nn

from fedet.wire import messages
from tests import fleet
from tests.fleet import IN_ORDER

FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
STARTS = pytest.mark.parametrize("trained", [False, True], ids=["fresh", "trained"])
SIZES = (16, 24, 32, 16, 24, 32, 16)
PARTS = [(1000 * x + 5000, y) for x, y in fleet.partitions(*SIZES)]
MISLABELLED = [(PARTS[0][0], (PARTS[0][1] + 1) % 3), *PARTS[1:]]
WEIGHTS = ("bn.weight", "bn.bias", "head.weight", "head.bias")
STATISTICS = ("bn.running_mean", "bn.running_var")


def raw():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(bn=nn.BatchNorm1d(4), head=nn.Linear(4, 3)))


@functools.cache
def trained_state():
    return fleet.train(raw(), PARTS[2], epochs=10) | {"bn.num_batches_tracked": np.array(300_000)}


def build(family, name, **options):
    if family is legacy and name in ("FedAdam", "FedYogi", "FedAdagrad", "FedOpt"):
        arrays = list(trained_state().values())
        strategy = getattr(family, name)(
            initial_parameters=ndarrays_to_parameters(arrays), **options
        )
        strategy.initial_parameters = None  # So that `initial=` decides, in both families.
        return strategy
    if family is legacy:
        renamed = {
            "num_malicious_nodes": "num_malicious_clients",
            "num_nodes_to_select": "num_clients_to_keep",
            "q": "q_param",
            "client_learning_rate": "qffl_learning_rate",
        }
        options = {renamed.get(key, key): value for key, value in options.items()}
        options |= {"Bulyan": {"to_keep": 0}, "QFedAvg": {"evaluate_fn": lambda *_: None}}.get(
            name, {}
        )
        name = name.removeprefix("Multi")
    return getattr(family, name)(**options)


@pytest.fixture
def start(federation):
    def start(strategy, trained, parts=PARTS, mods=(), **options):
        return federation(
            fleet.app(parts, raw, mods=mods),
            fleet.program(raw),
            clients=len(parts),
            strategy=strategy,
            initial=trained_state() if trained else None,
            config=IN_ORDER,
            **options,
        )

    return start


def flat(tensors, names=WEIGHTS):
    return np.concatenate([tensors[name].ravel() for name in names]).astype(float)


def rows(record, names=WEIGHTS):
    return np.stack([flat(update, names) for update in record.updates.values()])


def assert_moved(record, expected, names=WEIGHTS):
    np.testing.assert_allclose(
        flat(record.after, names), flat(record.before, names) + expected, rtol=2e-6, atol=2e-6
    )


def krum_ranking(updates, malicious):
    distances = np.square(updates[:, None] - updates).sum(-1)
    neighbours = max(len(updates) - malicious - 2, 1)
    return np.argsort(np.sort(distances)[:, 1 : neighbours + 1].sum(1), kind="stable")


@FAMILIES
@STARTS
@pytest.mark.parametrize(
    ("name", "options", "combine"),
    [
        ("FedAvg", {}, lambda u: np.average(u, 0, SIZES)),
        ("FedProx", {"proximal_mu": 0.1}, lambda u: np.average(u, 0, SIZES)),
        ("FedMedian", {}, lambda u: np.median(u, 0)),
        ("FedTrimmedAvg", {"beta": 0.2}, lambda u: np.sort(u, 0)[1:-1].mean(0)),
    ],
)
def test_a_rule_for_each_value(start, family, trained, name, options, combine):
    record = start(build(family, name, **options), trained).run_round()
    assert_moved(record, combine(rows(record, WEIGHTS + STATISTICS)), WEIGHTS + STATISTICS)


@FAMILIES
@STARTS
@pytest.mark.parametrize("name", ["FedAvgM", "FedAdagrad", "FedYogi", "FedAdam"])
def test_a_server_optimiser_follows_reddi_et_al(start, family, trained, name):
    eta, tau, beta_1, beta_2 = 0.05, 1e-2, 0.0 if name == "FedAdagrad" else 0.9, 0.99
    options = {"server_learning_rate": 0.8, "server_momentum": 0.7}
    strategy = build(family, name, **options if name == "FedAvgM" else {"eta": eta, "tau": tau})
    fed, m, v = start(strategy, trained), 0, 0
    for t in (1, 2, 3):
        record = fed.run_round()
        delta = np.average(rows(record), 0, SIZES)
        m = 0.7 * m + delta if name == "FedAvgM" else beta_1 * m + (1 - beta_1) * delta
        v += {
            "FedYogi": -(1 - beta_2) * delta**2 * np.sign(v - delta**2),
            "FedAdam": (1 - beta_2) * (delta**2 - v),
        }.get(name, delta**2)
        # Flower adds Adam's bias correction, and counts its steps from 2.
        bias = np.sqrt(1 - beta_2 ** (t + 1)) / (1 - beta_1 ** (t + 1)) if name == "FedAdam" else 1
        assert_moved(record, 0.8 * m if name == "FedAvgM" else eta * bias * m / (v**0.5 + tau))
        assert_moved(record, np.average(rows(record, STATISTICS), 0, SIZES), STATISTICS)


@FAMILIES
@STARTS
@pytest.mark.parametrize("keep", [1, 3])
def test_krum_selects_by_the_parameters_and_never_the_bad_client(start, family, trained, keep):
    name, options = ("MultiKrum", {"num_nodes_to_select": keep}) if keep > 1 else ("Krum", {})
    fed = start(build(family, name, num_malicious_nodes=1, **options), trained, MISLABELLED)
    for _ in range(2):
        record = fed.run_round()
        chosen, names = krum_ranking(rows(record), 1)[:keep], WEIGHTS + STATISTICS
        assert 0 not in chosen
        mean = np.average(rows(record, names)[chosen], 0, np.take(SIZES, chosen))
        assert_moved(record, mean, names)


def test_krum_passes_over_good_parameters_with_ruinous_statistics(start):
    best = krum_ranking(rows(start(message.FedAvg(), True).run_round()), 1)[0]
    mod = fleet.on_node(best, lambda content: overwrite(content, 1e11, STATISTICS))
    record = start(message.Krum(num_malicious_nodes=1), True, mods=[mod]).run_round()
    assert best in record.participants
    assert record.after["bn.running_mean"].max() < 1e4


@FAMILIES
@STARTS
def test_bulyan_follows_el_mhamdi_et_al(start, family, trained):
    strategy = build(family, "Bulyan", num_malicious_nodes=1)
    record = start(strategy, trained, MISLABELLED).run_round()
    updates, left, chosen = rows(record), list(range(7)), []
    for _ in range(7 - 2):
        chosen.append(left.pop(krum_ranking(updates[left], 1)[0]))
    values = updates[chosen]
    nearest = np.argsort(np.abs(values - np.median(values, 0)), 0)[: 7 - 4]
    assert_moved(record, np.take_along_axis(values, nearest, 0).mean(0))


@FAMILIES
@STARTS
def test_qfedavg_follows_li_et_al(start, family, trained):
    losses, q, lipschitz = [], 2.0, 10.0

    def note(content):
        losses.append(fleet.metric_record(content)["train_loss"])

    strategy = build(family, "QFedAvg", q=q, client_learning_rate=1 / lipschitz)
    record = start(strategy, trained, mods=[fleet.on_node(n, note) for n in range(7)]).run_round()
    loss, gradients = np.array(losses), -lipschitz * rows(record)
    h = q * loss ** (q - 1) * np.square(gradients).sum(1) + lipschitz * loss**q
    assert_moved(record, -(loss**q @ gradients) / h.sum())
    assert_moved(record, np.average(rows(record, STATISTICS), 0, loss**q), STATISTICS)


@STARTS
def test_fault_tolerant_fedavg_needs_its_share_of_the_clients(start, trained):
    fed = start(legacy.FaultTolerantFedAvg(min_completion_rate_fit=0.8), trained)
    fed.fail(0, "drop")
    fed.fail(1, "crash", round=2)
    first, second = fed.run_round(), fed.run_round()
    assert_moved(first, np.average(rows(first), 0, SIZES[1:]))
    assert "no result from 5 of 7" in second.notes[0]


@FAMILIES
@STARTS
@pytest.mark.parametrize("side", ["Server", "Client"])
@pytest.mark.parametrize("factor", [0.05, 20])
def test_adaptive_clipping_finds_the_median_norm(start, family, trained, side, factor):
    def median_norm(record):
        return np.median(np.linalg.norm(rows(record, WEIGHTS), axis=1))

    def undo(message, context, call_next):
        """Every round starts from the same model, so the norms stay what they are."""
        reply = call_next(message, context)
        sent = messages.read_arrays(message.content).values()
        change = plain.updates[context.node_id].values()
        names = messages.read_arrays(reply.content)
        moved = zip(names, sent, change, strict=True)
        messages.write_arrays(reply.content, {name: a + c for name, a, c in moved})
        return reply

    plain = start(family.FedAvg(), trained).run_round()
    wrapper = getattr(family, f"DifferentialPrivacy{side}SideAdaptiveClipping")
    strategy = wrapper(family.FedAvg(), 0.0, 7, factor * median_norm(plain), clip_norm_lr=1.0)
    fed = start(strategy, trained, mods=[undo])
    for _ in range(15):
        fed.run_round()
    assert strategy.clipping_norm == pytest.approx(median_norm(plain), rel=0.3)


def overwrite(content, value, names=None):
    arrays = messages.read_arrays(content)
    changed = {name: np.full_like(arrays[name], value) for name in names or arrays}
    messages.write_arrays(content, arrays | changed)


@FAMILIES
@pytest.mark.parametrize(
    "name",
    [
        *("FedAvg", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "QFedAvg"),
        *("FedMedian", "FedTrimmedAvg", "Krum", "Bulyan"),
        *(f"{s}Side{k}Clipping" for s in ("Server", "Client") for k in ("Fixed", "Adaptive")),
    ],
)
@pytest.mark.filterwarnings("ignore:The running statistics")
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_one_update_of_3e38_does_not_end_the_run(start, family, name):
    options = {
        "FedAvgM": {"server_momentum": 0.9},
        "QFedAvg": {"client_learning_rate": 0.1},
        "Bulyan": {"num_malicious_nodes": 1},
    }
    if name.endswith("Clipping"):
        settings = {"clipping_norm": 1.0} if "Fixed" in name else {}
        wrapper = getattr(family, f"DifferentialPrivacy{name}")
        strategy = wrapper(family.FedAvg(), 0.0, num_sampled_clients=7, **settings)
    else:
        strategy = build(family, name, **options.get(name, {}))
    mod = fleet.on_node(3, lambda content: overwrite(content, 3e38))
    fed = start(strategy, True, mods=[mod], test=PARTS[2])
    for record in fed.run_round(), fed.run_round():
        assert record.updated
        assert record.loss < 1
