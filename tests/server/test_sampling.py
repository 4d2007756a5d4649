"""A round's cost follows its clients, not the population that they are drawn from."""

import random
import tracemalloc

from flwr.server import SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.criterion import Criterion

import fedet
from fedet.simulation.grid import LocalGrid
from tests import fleet


def sampled(strategy, population):
    run = fedet.server_app(fleet.program(), strategy=strategy).start(LocalGrid(population, None))
    return list(run.rounds.requests.sample("train", 1, fleet.state_of(fleet.mlp())))


def test_a_legacy_strategy_samples_without_listing_the_population():
    fleet.program()
    tracemalloc.start()
    try:
        assert len(sampled(legacy.FedAvg(fraction_fit=1e-5), 10**6)) == 10
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_legacy_strategy_draws_what_flowers_manager_would():
    class Odd(Criterion):
        def select(self, client):
            return client.node_id % 2

    class Compares(legacy.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            theirs = SimpleClientManager()
            for proxy in client_manager.all().values():
                theirs.register(proxy)
            for arguments in (7,), (7, 2, Odd()), (51, 2):
                draws = []
                for manager in theirs, client_manager:
                    random.seed(3)
                    draws.append(manager.sample(*arguments))
                assert draws[0] == draws[1]
            return super().configure_fit(server_round, parameters, client_manager)

    assert sampled(Compares(), 50) == list(range(50))
