"""The pooled metrics against scikit-learn's on all the rows."""

import functools
import pickle

import numpy as np
import pytest
import torch
from flwr.server import strategy as legacy
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torch import nn

import fedet
from fedet import metrics
from fedet.wire import messages
from fedet.wire.protocol import Reply
from fedet.wire.sums import Packed, Sum
from tests import fleet

RANKED = {"auc": metrics.auc, "ap": metrics.average_precision}
COUNTED = {"f1": metrics.f1, "precision": metrics.precision, "recall": metrics.recall}
MAE = metrics.Pooled(lambda out, y: [abs(out[:, 0] - y).sum(), len(y)], lambda t: t[0] / t[1])
MASKS = pytest.mark.parametrize("secagg", [None, fedet.SecAgg()], ids=["plain", "secagg"])


def oracle(scores, y, said):
    """`scores` and `y` are vectors for two classes, and else have a column for each."""
    options = {"average": "binary" if scores.ndim == 1 else "macro", "zero_division": 0}
    truth = np.eye(scores.shape[1])[y] if y.ndim < scores.ndim else y
    return {
        "auc": sk.roc_auc_score(truth, scores),
        "ap": sk.average_precision_score(truth, scores),
        **{name: getattr(sk, f"{name}_score")(y, said, **options) for name in COUNTED},
    }


def of_logits(logits, y):
    logits = logits.astype(float)
    scores = logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else softmax(logits, axis=1)
    return oracle(scores, y, logits.argmax(axis=1))


def assert_scores(found, expected, bins=0.002):
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, abs=bins if name in RANKED else 1e-12), name


def noisy(classes, rows=300, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return (rng.normal(size=(rows, classes)) + np.eye(classes)[y]).astype(np.float32), y


def scores_of(outputs, y):
    return {name: metric(outputs, y) for name, metric in (RANKED | COUNTED).items()}


@pytest.mark.parametrize("classes", [2, 5])
def test_one_set_of_rows_has_the_exact_scores(classes):
    logits, y = noisy(classes)
    expected = of_logits(logits, y)
    ignored = np.r_[logits, logits[:4]], np.r_[y, [-100] * 4]
    tokens = logits.reshape(10, 30, -1), y.reshape(10, 30)
    for form in ((softmax(logits, 1), y), ignored, tokens, (tokens[0].swapaxes(1, 2), tokens[1])):
        assert_scores(scores_of(*form), expected, 1e-9)


def test_a_lone_output_is_a_logit_or_a_probability():
    logits, y = noisy(2)
    lone = logits[:, 1] - logits[:, 0]
    for outputs, targets in ((lone, y), (lone[:, None], y * 1.0), (expit(lone), y[:, None])):
        assert_scores(scores_of(outputs, targets), oracle(lone, y, lone > 0), 1e-9)


def test_several_targets_are_averaged():
    logits, _ = noisy(3)
    y = (logits + noisy(3, seed=1)[0] > 0.5).astype(int)
    assert_scores(scores_of(logits, y), oracle(logits, y, logits > 0), 1e-9)
    assert metrics.rmse(logits, y) == pytest.approx(sk.root_mean_squared_error(y, logits))


@pytest.mark.parametrize("metric", RANKED.values(), ids=RANKED)
@pytest.mark.parametrize("rows", [12, 200, 20_000])
@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-20, 0), (1e20, 0), (1e-4, 0.5), (0.1, 50_000), (2e-7, 1)]
)
def test_bins_settle_within_three_recounts(metric, rows, scale, offset):
    logits, y = noisy(2, rows)
    scores, edges = (np.diff(logits)[:, 0] * scale + offset).astype(np.float32), None
    for _ in range(4):
        total = metric.count(scores, y, edges)
        if (edges := metric.finer(total, edges)) is None:
            break
    exact = sk.roc_auc_score if metric is metrics.auc else sk.average_precision_score
    assert edges is None
    assert metric.of(total) == pytest.approx(exact(y, scores), abs=0.002)


@functools.cache
def identity(classes):
    model = nn.Linear(classes, classes)
    model.load_state_dict({"weight": torch.eye(classes), "bias": torch.zeros(classes)})
    return fedet.export(model, nn.CrossEntropyLoss(), noisy(classes, 64))


def sites_of(x, y):
    """The first site has only one class."""
    order = np.r_[np.flatnonzero(y == 0)[:20], np.flatnonzero(y != 0), np.flatnonzero(y == 0)[20:]]
    rest = np.random.default_rng(0).permutation(order[20:])
    return [(x[rows], y[rows]) for rows in (order[:20], rest[:90], rest[90:])]


def evaluated(sites, *, own=None, around=None, **options):
    """A round that leaves the model as it is, on clients that have no metrics but their `own`."""
    program = identity(sites[0][0].shape[1])

    def client_fn(context):
        data = sites[context.node_config["partition-id"]]
        return fedet.ExecuTorchClient(program, data, data, metrics=own)

    app = around and functools.partial(around, app=fedet.client_app(client_fn))
    clients = {"client_app": app} if app else {"client_fn": client_fn}
    result = fedet.simulate(
        program,
        len(sites),
        **clients,
        evaluate_clients=True,
        **{"rounds": 1, "config": {"lr": 0.0}, "workers": 0, "progress": False} | options,
    )
    return result.history[-1]


@MASKS
@pytest.mark.parametrize(("classes", "scale", "offset"), [(2, 1, 0), (2, 1e-3, 5), (3, 1e-4, 0)])
def test_the_server_names_the_metrics_and_pools_them(secagg, classes, scale, offset):
    x, y = noisy(classes)
    x = x * np.float32(scale) + offset * np.arange(classes, dtype=np.float32)
    sites = sites_of(x, y)
    record = evaluated(sites, metrics=RANKED | COUNTED, secagg=secagg)
    assert_scores(record.metrics, of_logits(x, y))
    assert (record.notes, record.failures) == ((), ())
    if secagg:
        assert not record.client_scores
    else:
        assert "auc" not in record.client_scores[0]
        assert_scores(record.client_scores[1], of_logits(*sites[1]), 1e-3 if offset else 1e-9)


@MASKS
def test_metrics_that_the_clients_bring_are_pooled_too(secagg):
    x, y = noisy(2)
    own = {"auc": metrics.auc, "mae": MAE}
    options = {"metrics": {"mae": MAE}, "secagg": secagg, "strategy": legacy.FedAvg()}
    record = evaluated(sites_of(x, y), own=own, **options)
    assert_scores(record.metrics, {"auc": of_logits(x, y)["auc"]})
    assert record.metrics["mae"] == pytest.approx(sk.mean_absolute_error(y, x[:, 0]))


def test_a_metric_that_no_client_has_is_no_number():
    record = evaluated(sites_of(*noisy(2)), metrics={"mae": MAE})
    assert np.isnan(record.metrics["mae"])
    assert "3 client(s) sent no counts for 'mae'" in record.notes[0]


def test_under_masks_no_counts_leave_in_the_clear():
    x, y = noisy(2)
    app, seen = fedet.client_app(lambda _: fedet.ExecuTorchClient(train=(x, y), test=(x, y))), []

    def watched(message, context):
        reply = app(message, context)
        seen.append(messages.read_details(reply.content))
        return reply

    options = {"secagg": fedet.SecAgg(), "metrics": RANKED, "evaluate_clients": True}
    fedet.simulate(identity(2), 3, client_app=watched, rounds=1, workers=0, **options)
    parts = [part for details in seen for part in (details.sums or {}).values()]
    assert parts
    assert not any(part.values.data for part in parts)


@MASKS
def test_a_recount_that_loses_a_client_is_not_used(secagg):
    x, y = noisy(2)
    sites = [*sites_of(x * np.float32(1e-4) + np.float32([0, 5]), y)] * 2

    def leaves(message, context, call_next):
        if context.node_id == 1 and "edges" in str(message.content["config"].get("fedet-metrics")):
            raise fedet.DeclinedError("The battery is low.")
        return call_next(message, context)

    record = evaluated(sites, metrics={"auc": metrics.auc}, mods=[leaves], secagg=secagg)
    assert record.loss == pytest.approx(evaluated(sites).loss, rel=1e-4)
    assert "may be off" in record.notes[0]


def test_damaged_counts_cost_only_their_client():
    def damages(message, context, app):
        reply = app(message, context)
        if context.node_id == 0 and (details := messages.read_details(reply.content)).sums:
            details.sums["f1"] = Sum(values=Packed(dtype="<u4", shape=(2**40,), data=b"x"))
            reply.content.update(messages.write_reply(Reply(details=details), None))
        return reply

    sites = sites_of(*noisy(2))
    record = evaluated(sites, metrics=COUNTED, around=damages)
    assert [failure.client for failure in record.failures] == [0]
    rest = of_logits(*map(np.concatenate, zip(*sites[1:], strict=True)))
    assert_scores(record.metrics, {"f1": rest["f1"]})


def test_they_choose_the_best_round_and_score_the_servers_test():
    parts = fleet.partitions()
    x, y = map(np.concatenate, zip(*parts, strict=True))
    chosen = {"auc": fedet.metric_on(0, metrics.auc), "f1": metrics.f1}
    result = fleet.simulate(test=(x, y), client_tests=parts, metrics=chosen, keep_best="client_auc")
    record = result.history[result.best.round - 1]
    logits = fleet.loaded(fleet.mlp, result.best.state_dict)(torch.tensor(x)).detach().numpy()
    expected = {name: of_logits(logits, y)[name] for name in chosen}
    assert_scores(record.metrics, expected, 1e-9)
    assert_scores(record.client_metrics, expected)


def test_a_built_in_metric_is_still_one_in_a_worker():
    assert pickle.loads(pickle.dumps(metrics.f1)) is metrics.f1
