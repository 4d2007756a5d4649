import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.wire import messages
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp

PARTS = fleet.partitions()
FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])


def change_arrays(change):
    return lambda content: messages.write_arrays(content, change(messages.read_arrays(content)))


def set_metric(key, value):
    return lambda content: fleet.metric_record(content).update({key: value})


BAD_REPLIES = {
    "infinite": (change_arrays(lambda t: {k: a + np.inf for k, a in t.items()}), "non-finite"),
    "beyond float32": (
        change_arrays(lambda t: {k: a.astype(float) + 1e300 for k, a in t.items()}),
        "non-finite",
    ),
    "broadcastable": (change_arrays(lambda t: {k: a[:1] for k, a in t.items()}), "has shape"),
    "short": (change_arrays(lambda t: dict(list(t.items())[:3])), "missing|3 arrays, not 4"),
    "no arrays": (lambda content: content.pop(messages.array_key(content)), "missing|other"),
    "negative count": (lambda content: fleet.write_count(content, -5), "is -5"),
    "huge count": (lambda content: fleet.write_count(content, 10**15), "whole number"),
    "fractional count": (lambda content: fleet.write_count(content, 2.5), "is 2.5"),
    "nan metric": (set_metric("train_loss", float("nan")), "train_loss is nan"),
    "other program": (
        lambda content: content.update({"fedet": ConfigRecord({"fedet-program": "f" * 64})}),
        "digest ffffffffffff",
    ),
}


def outside(mod):
    """A fleet whose replies `mod` alters after the fedet app has finished with them."""
    app = fleet.app()
    return lambda request, context: mod(request, context, app)


@FAMILIES
@pytest.mark.parametrize("case", BAD_REPLIES)
def test_a_bad_reply_is_dropped_and_reported(federation, family, case):
    change, reason = BAD_REPLIES[case]
    app = outside(fleet.on_node(2, change))
    record = federation(app, fleet.program(), strategy=family.FedAvg(), config=IN_ORDER).run_round()
    (failure,) = record.failures
    assert (failure.client, failure.stage, record.participants) == (2, "train", (0, 1))
    assert any(text in failure.reason for text in reason.split("|"))
    assert_close(record.after, fleet.fedavg(mlp, PARTS[:2], 1)[0])


def test_metrics_that_clients_do_not_share_are_kept_from_the_strategy(federation):
    app = outside(fleet.on_node(1, set_metric("histogram", [1, 2])))
    record = federation(app, fleet.program()).run_round()
    assert record.participants == (0, 1, 2)
    assert record.strategy_metrics["train"] == {"train_loss": pytest.approx(record.train_loss)}
    assert "histogram" in record.notes[0]


@pytest.mark.parametrize(
    ("strategy", "change"),
    [
        (legacy.FedAvg(), set_metric("histogram", [1, 2])),
        (message.FedAvg(), lambda content: content.update({"more": MetricRecord()})),
    ],
)
def test_metrics_that_flower_cannot_read_fail_only_their_client(federation, strategy, change):
    app = outside(fleet.on_node(1, change))
    assert federation(app, fleet.program(), strategy=strategy).run_round().participants == (0, 2)


def test_a_reply_in_another_order_is_matched_by_name(federation):
    """Server momentum pairs arrays by position."""
    app = outside(fleet.on_node(0, change_arrays(lambda t: dict(reversed(t.items())))))
    strategy = message.FedAvgM(server_momentum=0.5)
    record = federation(app, fleet.program(), strategy=strategy, config=IN_ORDER).run_round()
    assert_close(record.after, fleet.fedavg(mlp, PARTS, 1)[0])


@FAMILIES
def test_a_round_with_no_usable_reply_leaves_the_model_and_says_so(federation, family):
    fed = federation(fleet.app(), fleet.program(), strategy=family.FedAvg())
    for client, fault in enumerate(["nan", "crash", "no-data"]):
        fed.fail(client, fault, round=2)
    first, second, third = (fed.run_round() for _ in range(3))
    assert (first.updated, second.updated, third.updated) == (True, False, True)
    assert_same(second.after, first.after)
    assert "unchanged" in str(second)


def test_an_aggregate_that_overflows_is_refused_and_forgotten(federation):
    def huge_at_first(request, context, call_next):
        reply = call_next(request, context)
        if request.content["config"]["server-round"] == 1:
            change_arrays(lambda t: {k: a + 3e38 for k, a in t.items()})(reply.content)
        return reply

    strategy = message.FedAvgM(server_momentum=0.9, server_learning_rate=2.0)
    fed = federation(fleet.app(mods=[huge_at_first]), fleet.program(), strategy=strategy)
    assert not fed.run_round().updated
    assert np.abs(fed.run_round().after["head.bias"]).max() < 1


def test_a_run_that_never_trains_is_an_error_with_the_clients_reason():
    with pytest.raises(fedet.FedetError, match=r"(?s)Nothing was trained.*3 clients.*drop_last"):
        fleet.simulate(fleet.partitions(5, 5, 5), config={"drop-last": True})
