"""An algorithm's state across restarts, lost replies and later runs."""

import copy

import pytest
from flwr.app import Context, RecordDict
from flwr.serverapp import strategy as message

import fedet
from fedet.algorithms import Ditto, Scaffold
from fedet.simulation.grid import LocalGrid
from tests import fleet
from tests.device import support
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp


@pytest.mark.parametrize("algorithm", [Scaffold(), Ditto()], ids=str)
@pytest.mark.parametrize("strategy", [message.FedAvg, message.FedAdam])
def test_a_resumed_simulation_ends_on_the_same_bits(tmp_path, algorithm, strategy):
    def run(rounds, **options):
        sampling = strategy(fraction_train=0.7)
        options |= {"algorithm": algorithm, "strategy": sampling, "config": {"lr": 0.1}}
        return fleet.simulate(rounds=rounds, **options)

    run(2, run_dir=tmp_path)
    resumed, whole = run(5, run_dir=tmp_path, resume=True), run(5)
    assert_same(resumed.state_dict, whole.state_dict)
    assert resumed.history == whole.history
    for client, tensors in whole.personal.items():
        assert_same(resumed.personal[client], tensors)
    with pytest.raises(fedet.ConfigError, match="its algorithm is"):
        fleet.simulate(rounds=6, run_dir=tmp_path, resume=True, strategy=strategy())


def test_devices_keep_their_state_through_a_restart_but_not_into_another_run(tmp_path):
    nodes, options = support.nodes(tmp_path / "devices"), {"algorithm": Scaffold()}
    expected = fleet.simulate(support.PARTS, rounds=3, **options).state_dict
    support.run(nodes, rounds=2, run_dir=tmp_path / "run", **options)
    resumed = support.run(nodes, rounds=3, run_dir=tmp_path / "run", resume=True, **options)
    assert_same(resumed.state_dict, expected)
    assert_same(support.run(nodes, rounds=3, **options).state_dict, expected)


def test_a_personal_model_outlasts_its_run_and_is_the_devices_own(tmp_path):
    nodes = support.nodes(tmp_path)
    for algorithm in (Ditto(lam=0), Scaffold(), Ditto(lam=0)):
        support.run(nodes, algorithm=algorithm)
    own = fedet.Device(tmp_path / "1").latest_model().state_dict()
    assert_close(own, fleet.train(mlp(), support.PARTS[1], epochs=2))


@pytest.mark.parametrize("compression", [None, "topk:0.3"])
@pytest.mark.parametrize("missed", [(1,), (2, 3), (2, 4)], ids=str)
def test_a_lost_reply_is_as_if_its_client_had_not_trained(
    federation, tmp_path, missed, compression
):
    def run(fault, folder):
        for last in (missed[-1], 6):  # The server must remember it across a restart.
            options = {
                "run_dir": folder,
                "resume": True,
                "rounds": last,
                "compression": compression,
            }
            fed = federation(fleet.app(), fleet.program(), algorithm=Scaffold(), **options)
            for number in (n for n in missed if n > len(fed.history)):
                fed.fail(1, fault, round=number)
            while len(fed.history) < last:
                fed.run_round()
        return fed.state_dict()

    assert_same(run("late", tmp_path / "late"), run("drop", tmp_path / "drop"))


def test_a_round_that_is_asked_again_starts_from_the_same_state(federation):
    def twice(request, context):
        app(copy.deepcopy(request), context)
        return app(request, context)

    app = fleet.app()
    once, again = (federation(each, fleet.program(), algorithm=Scaffold()) for each in (app, twice))
    for _ in range(3):
        assert_same(again.run_round().after, once.run_round().after)


def test_a_device_takes_back_a_round_that_a_crash_cut_short(tmp_path):
    class Crashing(message.FedAvg):
        crashes = False

        def configure_train(self, server_round, *arguments):
            asked = list(super().configure_train(server_round, *arguments))
            return asked[1:] if server_round == 2 and not Crashing.crashes else asked

        def aggregate_train(self, server_round, replies):
            if server_round == 2 and Crashing.crashes:
                raise KeyboardInterrupt
            return super().aggregate_train(server_round, replies)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def run(folder):
        grid = LocalGrid.serving(support.nodes(folder), 2)
        grid.population, grid.get_node_ids = None, lambda: range(2)  # As real nodes are seen.
        options = {"algorithm": Scaffold(), "strategy": Crashing(), "config": IN_ORDER}
        server = fedet.server_app(
            fleet.program(), rounds=4, run_dir=folder / "run", resume=True, **options
        )
        server(grid, Context(1, 0, {}, RecordDict(), {}))
        return server.result.state_dict

    expected = run(tmp_path / "whole")
    Crashing.crashes = True
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut")
    Crashing.crashes = False  # Both devices trained in round 2, and only one is asked to again.
    assert_same(run(tmp_path / "cut"), expected)
