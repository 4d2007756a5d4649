"""Workers sum their own clients' updates, and nothing that a run gives shows whether they did."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.algorithms import FedNova, Scaffold
from fedet.server.folding import Fold
from fedet.server.mean import GroupedMean
from fedet.simulation.codec import encode_requests
from fedet.simulation.grid import Job, claim_identity
from fedet.simulation.workers.last_model import LastModel
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp, normed

PARTS = fleet.partitions(*(8 + 2 * (client % 5) for client in range(21)))


def passes_on(request, context, call_next):
    """Any mod keeps the workers from folding."""
    return call_next(request, context)


class Diverges(fedet.Algorithm):
    def train(self, client):
        client.fit()
        if len(client.data) == 9:
            client.weights = client.weights + 1e15


@pytest.fixture
def run(monkeypatch):
    """Simulates, and also gives the clients that were folded and the means in float64."""
    folded, means = [], []
    update, result = Fold.update, GroupedMean.result
    monkeypatch.setattr(Fold, "update", lambda *a: folded.append(u := update(*a)) or u)
    monkeypatch.setattr(GroupedMean, "result", lambda s: means.append(m := result(s)) or dict(m))

    def run(*arguments, **options):
        folded.clear()
        means.clear()
        outcome = fleet.simulate(*arguments, **options)
        return outcome, [update.client for update in folded], list(means)

    return run


def assert_alike(ours, theirs):
    assert ours[0].history == theirs[0].history
    assert_same(ours[0].state_dict, theirs[0].state_dict)
    for mean, expected in zip(ours[2], theirs[2], strict=True):
        assert_same(mean, expected)
    assert list(ours[0].personal) == list(theirs[0].personal)
    for client, tensors in theirs[0].personal.items():
        assert_same(ours[0].personal[client], tensors)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"personal": "head.*", "dropout_rates": 0.2, "initial": normed().state_dict()},
        lambda: {"strategy": legacy.FedAvgM(server_momentum=0.9), "compression": "topk"},
        lambda: {"strategy": message.FedAdam(fraction_train=0.9)},
        lambda: {"algorithm": Scaffold(), "speeds": 1, "timeout": 15},
        lambda: {
            "algorithm": FedNova(),
            "speeds": [1, 100, 100] * 7,
            "config": IN_ORDER | {"deadline-seconds": 4},
        },
    ],
    ids=["dropouts", "legacy", "optimiser", "timeouts", "deadlines"],
)
def test_folding_changes_no_bit_and_no_record(run, options):
    folding, whole = (
        run(PARTS, normed, **options()),
        run(PARTS, normed, mods=[passes_on], **options()),
    )
    assert folding[1] == [client for r in folding[0].history for client in r.participants]
    assert whole[1] == []
    assert_alike(folding, whole)


def test_a_bad_update_in_a_group_is_refused_as_ever(run):
    parts = [*PARTS[:3], fleet.examples(9), *PARTS[3:9], None, *PARTS[9:12]]
    folding = run(parts, rounds=1, algorithm=Diverges())
    assert folding[1] == [0, 1, 2, 8, 9, 11, 12, 13]
    assert "has diverged" in folding[0].history[0].failures[0].reason
    assert_alike(folding, run(parts, rounds=1, algorithm=Diverges(), mods=[passes_on]))
    assert_close(folding[0].state_dict, fleet.fedavg(mlp, PARTS[:12], 1)[0])


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"strategy": message.FedMedian()},
        lambda: {"strategy": message.FedAvg(train_metrics_aggr_fn=lambda *_: {})},
        lambda: {"strategy": fedet.central_dp(clients=3, noise_multiplier=1, clipping_norm=1)},
        lambda: {"secagg": fedet.SecAgg()},
    ],
    ids=["robust", "metrics", "central DP", "SecAgg+"],
)
def test_nothing_is_folded_for_a_server_that_needs_more_than_the_mean(run, options):
    result, folded, _ = run(rounds=1, **options())
    assert (result.history[0].participants, folded) == ((0, 1, 2), [])


def test_tables_are_folded_only_once_the_run_has_an_order_of_columns(run):
    def table(client):
        x, y = PARTS[client]
        frame = pd.DataFrame(x, columns=list("abcd"))
        return frame[list("dcba")] if client == 1 else frame, y

    result, folded, _ = run({client: table(client) for client in range(3)})
    assert [record.participants for record in result.history] == [(0, 2), (0, 1, 2)]
    assert folded == [0, 1, 2]


def test_any_number_of_workers_gives_the_same_bits_and_a_crash_costs_one_client(run):
    parts = PARTS * 6

    class Crashing:
        def __len__(self):
            return len(parts)

        def __getitem__(self, client):
            return os._exit(3) if client == 43 else parts[client]

    one, three = (run(Crashing(), rounds=1, workers=workers) for workers in (1, 3))
    assert one[0].history[0].failures == (
        fedet.Failure(43, "train", "The worker process exited with code 3."),
    )
    assert_alike(one, three)
    others = [part for client, part in enumerate(parts) if client != 43]
    assert_close(one[0].state_dict, fleet.fedavg(mlp, others, 1)[0])


def test_a_model_goes_to_a_worker_once():
    def jobs(value):
        arrays = fedet.initial_arrays(fleet.program())
        arrays["head.bias"].data = np.full(10_000, value).tobytes()
        contents = [RecordDict({"arrays": arrays}), RecordDict(), RecordDict({"arrays": arrays})]
        requests = (("", Message(content, 0, "train")) for content in contents)
        return [Job(node, 1, packet, b"") for node, packet in encode_requests(requests)]

    claim_identity()
    sender, worker, sizes = LastModel(), LastModel(), []
    for batch in map(jobs, (1.0, 1.0, 2.0, 2.0, 1.0)):
        sent = pickle.dumps(sender.left_out_of(batch))
        assert worker.put_into(pickle.loads(sent)) == batch
        sizes.append(len(sent) // 80_000)
    assert sizes == [1, 0, 1, 0, 1]


def test_a_strategy_may_fill_one_record_anew_each_round():
    class Reusing(message.FedAvg):
        content = RecordDict()

        def configure_train(self, *arguments):
            requests = list(super().configure_train(*arguments))
            self.content.update(requests[0].content)
            for request in requests:
                request.content = self.content
            return requests

    ours = fleet.simulate(strategy=Reusing(), compression="topk", mods=[passes_on])
    theirs = fleet.simulate(strategy=message.FedAvg(), compression="topk")
    assert_close(ours.state_dict, theirs.state_dict)
