"""Limits on participation and correlated noise, against dense matrices and what real runs show."""

import itertools
import os
import random
import stat
import threading
import tracemalloc

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from flwr.serverapp import strategy as message

import fedet
from fedet.algorithms import FedBuff, Scaffold
from fedet.privacy.dp import Clipping
from fedet.privacy.participation import Participation
from fedet.simulation.grid import LocalGrid
from tests import fleet
from tests.privacy.support import pushing, wide

THETA = (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778)
OMEGA = (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734)
PARTS = fleet.partitions(8, 9, 10, 12, 10, 16)


class Killed(BaseException):
    pass


def limited(k=2, b=3, size=2, **options):
    options = ({} if "target_epsilon" in options else {"noise_multiplier": 1.0}) | options
    return fedet.central_dp(
        clients_per_round=size, max_participations=k, min_separation=b, clipping_norm=0.5, **options
    )


def toeplitz(rounds):
    column = [1] + [np.dot(OMEGA, np.power(THETA, i)) for i in range(rounds - 1)]
    return np.array([column[i::-1] + [0] * (rounds - i - 1) for i in range(rounds)])


def worst(gram, k, b):
    """The largest sensitivity of any pattern within the limits, whatever its directions."""
    patterns = (p for n in range(k) for p in itertools.combinations(range(len(gram)), n + 1))
    allowed = (p for p in patterns if all(np.diff(p) >= b))
    return max(np.abs(gram[np.ix_(p, p)]).sum() for p in allowed) ** 0.5


def flat(state):
    return np.concatenate([np.ravel(array) for array in state.values()]).astype(float)


def test_the_sensitivity_is_that_of_the_worst_pattern():
    for rounds, k, b in itertools.product((1, 4, 9), (1, 2, 3, 9), (1, 2, 4, 20)):
        for correlated, c in ((True, toeplitz(rounds)), (False, np.eye(rounds))):
            found = Participation(k, b).sensitivity(rounds, correlated)
            assert found == pytest.approx(worst(c.T @ c, k, b), rel=1e-12)
    assert Participation(None, 50).sensitivity(100, True) ** 2 / 2 == pytest.approx(3.17226586)


@pytest.mark.parametrize(
    ("rounds", "k", "b", "ratio"), [(120, 2, 60, 0.346), (1000, 4, 250, 0.158), (100, 100, 1, 1.73)]
)
def test_the_noise_that_leaves_less_in_the_models_is_chosen(rounds, k, b, ratio):
    def error(correlated):
        given = limited(k, b, target_epsilon=2, rounds=rounds, correlated_noise=correlated)
        noise = np.linalg.inv(toeplitz(rounds)) if correlated else np.eye(rounds)
        return given.noise_multiplier * np.linalg.norm(noise.cumsum(axis=0))

    assert error(True) / error(False) == pytest.approx(ratio, rel=2e-3)
    assert limited(k, b, rounds=rounds).correlated_noise is (ratio < 1)


@pytest.mark.parametrize(
    ("correlated", "options"), [(True, {}), (False, {}), (True, {"secagg": fedet.SecAgg()})]
)
def test_epsilon_is_that_of_the_measured_noise_across_a_resume(tmp_path, correlated, options):
    program = fleet.program(wide)
    models = [flat(fedet.Trainer(program).state_dict())]
    options |= {"config": {"lr": 0.0}, "run_dir": tmp_path, "resume": True, "progress": False}
    for last in (2, 6):
        result = fedet.simulate(
            program,
            PARTS,
            rounds=6,
            strategy=limited(target_epsilon=2, rounds=6, correlated_noise=correlated),
            on_round=lambda r, last=last: models.append(flat(r.state_dict)) or r.round == last,
            workers=0,
            **options,
        )
    covariance = np.cov(np.diff(models, axis=0) * 2 / 0.5)
    for done, record in enumerate(result.history, 1):
        sensitivity = worst(np.linalg.inv(covariance[:done, :done]), 2, 3)
        true = get_epsilon_gaussian(1 / sensitivity, 1e-5)
        assert record.epsilon == pytest.approx(true, rel=0.03)
    assert 1.99 < result.epsilon <= 2


def test_a_client_that_was_asked_has_taken_part_and_counts_as_zero(federation):
    program = fleet.program(wide)
    app = fedet.client_app(
        lambda context: fedet.ExecuTorchClient(program, PARTS[context.node_id]),
        mods=[pushing(dict.fromkeys(range(6), 1))],
    )
    fed = federation(app, program, clients=6, strategy=limited(noise_multiplier=1e-9))
    fed.fail(4, "drop")
    asked = []
    for _ in range(6):
        record = fed.run_round()
        asked.append({*record.participants, *(failure.client for failure in record.failures)})
        moved = np.linalg.norm(flat(record.after) - flat(record.before))
        assert moved == pytest.approx(len(record.participants) * 0.5 / 2, abs=1e-3)
    assert asked[:3] == asked[3:]
    assert set.union(*asked) == set(range(6))
    assert fed.history[0].notes[0] == "The noise of this run is correlated between rounds."
    with pytest.raises(fedet.FedetError, match="within the limits on participation"):
        fed.run_round()


def test_the_fewest_clients_fill_every_round_and_one_fewer_cannot():
    def fills(limits, clients, rounds, size):
        turns = {}
        for done in range(rounds):
            if len(nodes := limits.choose(range(clients), turns, done, size)) < size:
                return False
            turns |= {node: (turns.get(node, (0, 0))[0] + 1, done) for node in nodes}
        return True

    rng = random.Random(0)
    for _ in range(300):
        k, b, rounds, size = (rng.randint(1, most) for most in (5, 5, 20, 5))
        needed = (limits := Participation(k, b)).clients_for(rounds, size)
        assert fills(limits, needed, rounds, size)
        assert not fills(limits, needed - 1, rounds, size)


def test_a_fleet_waits_for_a_client_that_it_may_ask(monkeypatch, tmp_path):
    grid, online = LocalGrid.serving(fleet.app(PARTS), 2), [0]
    monkeypatch.setattr(grid, "population", None)
    monkeypatch.setattr(grid, "get_node_ids", online.copy)
    server = fedet.server_app(
        fleet.program(), strategy=limited(1, 1, 1), run_dir=tmp_path, timeout=30
    )
    run = server.start(grid)
    assert run.step().participants == (0,)
    threading.Timer(0.3, online.append, [1]).start()
    assert run.step().participants == (1,)
    run.release()


@pytest.mark.parametrize("kill_at", range(1, 15))
def test_no_round_leaves_twice_wherever_the_run_dies(tmp_path, monkeypatch, kill_at):
    """The run dies at a request, or just before a file is put in place."""
    seen, events, replace = set(), itertools.count(1), os.replace

    def maybe_die():
        if next(events) == kill_at:
            raise Killed

    def watch(request, context, call_next):
        seen.add(request.content["arrays"]["head.bias"].data)
        maybe_die()
        return call_next(request, context)

    def run():
        inner = message.FedAdam(fraction_evaluate=1e-9, min_evaluate_nodes=1)
        strategy = limited(1, 1, 1, rounds=3, strategy=inner, target_clipped_quantile=0.5)
        options = {"client_tests": PARTS[:3], "mods": [watch], "algorithm": Scaffold()}
        options |= {"strategy": strategy, "run_dir": tmp_path, "resume": True}
        return fleet.simulate(PARTS[:3], rounds=3, **options)

    monkeypatch.setattr("os.replace", lambda *args, **kw: (maybe_die(), replace(*args, **kw)))
    with pytest.raises(Killed):
        run()
    history = run().history
    assert len(seen) == 1 + 3
    assert sorted(record.participants for record in history) == [(0,), (1,), (2,)]
    true = get_epsilon_gaussian(1 / np.linalg.norm(toeplitz(3)[:, 0]), 1e-5)
    assert history[-1].epsilon == pytest.approx(true)
    assert not list(tmp_path.glob("*noise*"))


def test_the_buffers_are_the_owners_alone_and_go_with_the_budget(tmp_path):
    def run(rounds, **options):
        strategy = limited(**{"rounds": 3} | options)
        return fleet.simulate(
            PARTS, rounds=rounds, strategy=strategy, run_dir=tmp_path, resume=True
        )

    run(2)
    (path,) = tmp_path.glob("noise*")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for other in ({"k": 3}, {"b": 2}, {"noise_multiplier": 2}, {"correlated_noise": False}):
        with pytest.raises(fedet.ConfigError, match="Cannot resume"):
            run(3, **other)
    path.rename(tmp_path / "aside")
    assert fedet.load_run(tmp_path).round == 2
    with pytest.raises(fedet.ConfigError, match="correlated noise needs"):
        run(3)
    (tmp_path / "aside").rename(path)
    assert len(run(5).history) == len(run(5).history) == 3
    assert not list(tmp_path.glob("noise*"))
    with pytest.raises(fedet.ConfigError, match="removed when a budget is spent"):
        fleet.simulate(PARTS, rounds=5, strategy=limited(rounds=5), run_dir=tmp_path, resume=True)


def test_the_noise_keeps_four_copies_of_the_model():
    policy, model = limited(rounds=50).policy, {"w": np.zeros(100_000, np.float32)}
    tracemalloc.start()
    for _ in range(30):
        policy.release(model, model, Clipping(0.5), [])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / model["w"].nbytes == pytest.approx(4, abs=0.2)


def test_a_tensor_that_skips_a_round_or_changes_its_shape_starts_afresh():
    policy = limited(rounds=50, correlated_noise=True).policy
    for sizes in ({"a": 2, "b": 2}, {"a": 3}):
        model = {name: np.zeros(size) for name, size in sizes.items()}
        policy.release(model, model, Clipping(0.5), [])
    assert {name: each.shape for name, each in policy.noise.buffers.items()} == {"a": (4, 3)}


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: limited(k=0), "max_participations"),
        (lambda: limited(b=1.5), "min_separation"),
        (lambda: limited(size=None), "either clients, or clients_per_round"),
        (lambda: limited(None, None), "either clients, or clients_per_round"),
        (lambda: limited(size=None, clients=6, sample_rate=0.5), "not both"),
        (lambda: limited(None, None, clients=6, correlated_noise=True), "needs max_part"),
        (lambda: limited(strategy=FedBuff()), "must be FedAvg"),
        (lambda: fleet.simulate(PARTS, rounds=7, strategy=limited()), "need 7 clients"),
        (lambda: fleet.simulate(PARTS, rounds=4, strategy=limited(b=4)), "need 8 clients"),
    ],
)
def test_limits_that_cannot_hold_are_refused(call, text):
    with pytest.raises(fedet.ConfigError, match=text):
        call()
