"""The server folds each update in as it comes, and the order in which they come changes no bit."""

import random
import time
import tracemalloc

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from torch import nn

import fedet
from fedet.algorithms import Scaffold
from fedet.server import spool
from fedet.simulation.grid import LocalGrid
from fedet.simulation.jobs import Job, Outcome, run_job
from fedet.simulation.workers.pool import Pool
from fedet.wire.protocol import Reply, Request
from tests import fleet
from tests.fleet import assert_same

COPY = 4 * 400 * 400


@pytest.fixture(autouse=True)
def no_allowance_for_small_replies(monkeypatch):
    monkeypatch.setattr(spool, "_WAITING_BYTES", 0)


def wide():
    return nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 3))


def private(clients, **options):
    return fedet.central_dp(clients=clients, noise_multiplier=0.01, clipping_norm=1, **options)


def run(clients, build, order, rounds=1, **options):
    """A run whose clients answer in `order(jobs)`, and keep nothing but SecAgg+'s keys."""
    app = fleet.app(fleet.partitions(*range(8, 8 + clients)), build)

    def execute(jobs):
        for job in order(list(jobs)):
            outcome = run_job(app, job)
            yield outcome if "secagg" in options else Outcome(job.node, outcome.reply, b"")

    server = fedet.server_app(fleet.program(build), rounds=rounds, **options)
    result = server.start(LocalGrid(clients, execute)).finish()
    assert len(result.history[-1].participants) == clients
    return result.state_dict


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {},
        lambda n: {"strategy": legacy.FedProx(proximal_mu=0.1)},
        lambda n: {"strategy": message.FedAdam(train_metrics_aggr_fn=lambda *_: {})},
        lambda n: {"strategy": message.QFedAvg(client_learning_rate=0.1)},
        lambda n: {"compression": "int8"},
        lambda n: {"algorithm": Scaffold(), "strategy": private(n)},
        lambda n: {
            "secagg": fedet.SecAgg(shares=3, threshold=2),
            "strategy": private(n),
        },
    ],
    ids=["FedAvg", "legacy", "optimiser", "QFedAvg", "int8", "uploads", "SecAgg+"],
)
def test_more_clients_need_no_more_copies_of_the_model(options):
    def peak(clients):
        settings = options(clients)
        tracemalloc.start()
        try:
            run(clients, wide, reversed, config={"lr": 1e-3, "local-steps": 1}, **settings)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run(2, wide, list)
    few = peak(6)
    assert peak(18) - few < 3 * COPY


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"strategy": legacy.FedAvgM(server_momentum=0.9), "compression": "topk"},
        lambda: {"strategy": message.MultiKrum(num_nodes_to_select=4)},
        lambda: {"algorithm": Scaffold()},
    ],
)
@pytest.mark.filterwarnings("ignore:The short last batch")
def test_any_order_of_arrival_gives_the_same_bits(options):
    expected = run(12, fleet.normed, list, 2, **options())
    for order in reversed, lambda jobs: random.Random(0).sample(jobs, len(jobs)):
        assert_same(run(12, fleet.normed, order, 2, **options()), expected)


class Instant:
    """A worker that has each large reply at once."""

    made = 0

    def start(self):
        pass

    close = start

    def run(self, jobs):
        for job in jobs:
            self.made += 1
            yield [Outcome(job.node, Reply(size=2 << 20), b"")]


def test_workers_wait_for_a_slow_server_and_still_stop():
    pool = Pool(workers := [Instant(), Instant()])
    pool.start()
    outcomes = pool(Job(node, 50, Request(), b"") for node in range(50))
    for taken in range(1, 6):
        next(outcomes)
        time.sleep(0.02)
        assert sum(worker.made for worker in workers) <= taken + 1 + len(workers)
    pool.close()


def test_a_strategy_sees_every_record_of_a_reply():
    seen = []

    def add(request, context, call_next):
        reply = call_next(request, context)
        reply.content["extra"] = ConfigRecord({"node": context.node_id})
        return reply

    class Own(message.FedAvg):
        def aggregate_train(self, number, replies):
            seen.extend(reply.content for reply in replies)
            return super().aggregate_train(number, replies)

    def metrics(contents, _):
        seen.extend(contents)

    for strategy in Own(), message.FedAvg(train_metrics_aggr_fn=metrics):
        seen.clear()
        fleet.simulate(rounds=1, strategy=strategy, mods=[add])
        assert [content["extra"]["node"] for content in seen] == [0, 1, 2]
        assert all({"arrays", "metrics", "fedet"} < set(content) for content in seen)
        assert np.any(seen[0]["arrays"]["head.bias"].numpy())
