"""The ε of `central_dp`, against the sensitivity and the noise that real runs show."""

import functools
import os
import random

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from flwr import serverapp
from flwr.serverapp import strategy as message

import fedet
from fedet.accounting import Ledger, Release
from fedet.algorithms import Scaffold
from fedet.privacy.central import CentralDP
from fedet.simulation.grid import LocalGrid
from tests import fleet
from tests.privacy.support import pushing, wide
from tests.privacy.test_dp import Delegating

pytestmark = pytest.mark.filterwarnings("ignore:With a chance of")

NORM = 0.5
PARTS = fleet.partitions(8, 9, 40, 12, 10, 16)
SECAGG = {"secagg": fedet.SecAgg(threshold=2)}


def private(clients=6, noise=1.0, **options):
    return fedet.central_dp(clients=clients, noise_multiplier=noise, clipping_norm=NORM, **options)


def flowers_own(noise=1.0):
    config = serverapp.PrivacyConfig(
        1e-5,
        6,
        serverapp.NeighboringRelation.ADD_OR_REMOVE_ONE,
        serverapp.SamplingMethod.NO_AMPLIFICATION,
    )
    return message.DifferentialPrivacyServerSideFixedClipping(
        message.FedAvg(0.5, min_train_nodes=3),
        noise,
        NORM,
        3,
        accountant=serverapp.RdpAccountant(config),
    )


def step(record):
    return np.concatenate([np.ravel(a - record.before[n]) for n, a in record.after.items()])


@pytest.fixture
def start(federation):
    def start(strategy, pushes=None, clients=6, **options):
        def client_fn(context):
            data, algorithm = PARTS[context.node_id], options.get("algorithm")
            return fedet.ExecuTorchClient(fleet.program(wide), data, algorithm=algorithm)

        app = fedet.client_app(client_fn, mods=[pushing(pushes or {})])
        return federation(app, fleet.program(wide), clients=clients, strategy=strategy, **options)

    return start


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (functools.partial(private, clients_per_round=3), {}),
        (functools.partial(private, clients_per_round=3, clip_on_clients=True), {}),
        (functools.partial(private, clients_per_round=3), SECAGG),
        (functools.partial(private, clients=3), {}),
        (flowers_own, {}),
    ],
    ids=["server", "clients", "SecAgg+", "more nodes than declared", "Flower's accountant"],
)
def test_in_a_sample_of_fixed_size_a_client_has_a_replacement(start, build, options):
    """With the last node gone, others fill the sample. The worst is one that pushes back."""

    def first_round(clients, pushes=None, noise=1e-9, seed=0):
        return start(build(noise=noise), pushes, clients, seed=seed, **options).run_round()

    def swaps(seed):
        with_it, without = (set(first_round(n, seed=seed).participants) for n in (6, 5))
        return without - with_it if with_it - without == {5} else None

    (other,), seed = next((found, seed) for seed in range(50) if (found := swaps(seed)))
    with_it, without = (first_round(n, {5: 1, other: -1}, seed=seed) for n in (6, 5))
    sensitivity = np.linalg.norm(step(with_it) - step(without))
    assert sensitivity == pytest.approx(2 * NORM / 3, rel=1e-3)
    noised = first_round(6, noise=1.0)
    true = get_epsilon_gaussian(step(noised).std() / sensitivity, 1e-5)
    assert 0.97 * true < noised.epsilon < (1.12 if build is flowers_own else 1.03) * true


@pytest.mark.parametrize("options", [{}, SECAGG], ids=["plain", "SecAgg+"])
@pytest.mark.parametrize("rate", [None, 0.8])
def test_one_client_moves_the_model_by_its_norm_over_a_fixed_denominator(start, rate, options):
    expected = 6 * (rate or 1)
    fed = start(private(noise=1e-9, sample_rate=rate), dict.fromkeys(range(6), 1), **options)
    fed.fail(2, "drop", round=2)
    fed.fail(3, "nan", round=3)
    for _ in range(4):
        record = fed.run_round()
        moved = np.linalg.norm(step(record))
        assert moved == pytest.approx(len(record.participants) * NORM / expected, abs=1e-3)
    fed = start(private(sample_rate=rate), **options)
    true = Ledger()
    for _ in range(2):
        record = fed.run_round()
        noise = step(record).std() / (NORM / expected)
        is_exposed = any("no credit" in note for note in record.notes)
        true = true.plus(Release(float(noise), 1 if is_exposed else rate or 1))
        assert record.epsilon == pytest.approx(true.epsilon(1e-5), rel=0.03)


@pytest.mark.parametrize(
    ("secagg", "drawn", "dropped", "is_exposed"),
    [
        ({}, 1, 0, True),
        ({}, 2, 0, True),
        ({}, 3, 0, False),
        ({}, 6, 1, False),
        ({}, 6, 2, True),
        ({}, 6, 3, True),
        ({}, 6, 4, False),
        ({"shares": 3, "threshold": 2}, 6, 0, False),
        ({"shares": 3, "threshold": 2}, 6, 1, True),
        ({"shares": 0.55, "threshold": 2}, 6, 0, True),  # A seventh would make 5 shares of 3.
    ],
    ids=str,
)
def test_where_one_client_decides_whether_secagg_gives_a_sum_its_draw_is_no_secret(
    start, monkeypatch, secagg, drawn, dropped, is_exposed
):
    monkeypatch.setattr(CentralDP, "draw", lambda _, nodes: nodes[:drawn])
    fed = start(private(sample_rate=0.5), secagg=fedet.SecAgg(**secagg))
    for client in range(dropped):
        fed.fail(client, "drop")
    record = fed.run_round()
    assert record.updated
    assert record.epsilon == Ledger().plus(Release(1, 1 if is_exposed else 0.5)).epsilon(1e-5)
    assert any("no credit" in note for note in record.notes) == is_exposed


def test_an_exposed_round_that_the_budget_cannot_pay_for_gives_no_model(monkeypatch):
    sizes = iter([6, 2])
    monkeypatch.setattr(CentralDP, "draw", lambda _, nodes: nodes[: next(sizes)])
    strategy = private(sample_rate=0.1, max_epsilon=4)
    result = fleet.simulate(PARTS, rounds=5, strategy=strategy, **SECAGG)
    assert len(result.history) == strategy.privacy_spent().num_releases == 1


@pytest.mark.parametrize("options", [{}, SECAGG], ids=["plain", "SecAgg+"])
def test_an_empty_round_has_the_same_noise_and_the_same_cost(start, options):
    nobody_drawn = start(private(sample_rate=1e-9), **options).run_round()
    assert step(nobody_drawn).std() == pytest.approx(NORM / 6e-9, rel=0.02)
    assert nobody_drawn.notes == ("The round added only noise: no client was drawn.",)
    fed = start(private(), **options)
    for client in range(6):
        fed.fail(client, "drop")
    nobody_left = fed.run_round()
    assert step(nobody_left).std() == pytest.approx(NORM / 6, rel=0.02)
    assert (nobody_left.updated, nobody_left.epsilon) == (
        True,
        pytest.approx(get_epsilon_gaussian(1, 1e-5), rel=1e-12),
    )


def test_a_run_in_which_no_client_can_train_is_still_an_error():
    with pytest.raises(fedet.FedetError, match=r"(?s)Nothing was trained in 3 .*drop_last"):
        options = {"config": {"drop-last": True}, "strategy": private(3), "rounds": 9}
        fleet.simulate(fleet.partitions(5, 5, 5), **options)


def test_clients_are_drawn_independently_and_by_no_seed():
    def drawn():
        random.seed(0)
        np.random.seed(0)
        strategy = private(10_000, sample_rate=0.05)
        server = fedet.server_app(fleet.program(), strategy=strategy, seed=0)
        requests = server.start(LocalGrid(10_000, None)).rounds.requests
        return set(requests.sample("train", 1, fleet.state_of(fleet.mlp())))

    draws = [drawn() for _ in range(30)]
    sizes = list(map(len, draws))
    assert np.mean(sizes) == pytest.approx(500, abs=25)
    assert 8 < np.std(sizes) < 42
    assert len(draws[0] & draws[1]) < 70


def test_adaptive_clipping_pays_for_its_count_too(federation):
    """Three updates are always clipped and one never, so only noise moves the norm."""
    strategy = private(4, noise=0.1, target_clipped_quantile=0.75)
    app = fleet.app(PARTS, mods=[pushing({0: 1e6, 1: 1e6, 2: 1e6})])
    fed = federation(app, fleet.program(), clients=4, strategy=strategy)
    counts, sums = [], []
    for _ in range(300):
        norm, record = strategy.clipping_norm, fed.run_round()
        counts.append(4 * (np.log(strategy.clipping_norm / norm) / 0.2 + 0.75))
        sums.append(4 * step(record) / norm)
    assert np.mean(counts) == pytest.approx(3, abs=0.07)
    assert np.std(counts) == pytest.approx(0.2, rel=0.25)
    assert np.linalg.norm(np.mean(sums, 0)) == pytest.approx(3, rel=0.02)
    noise = 1 / np.hypot(1 / np.std(sums), 0.5 / np.std(counts))
    assert record.epsilon == pytest.approx(get_epsilon_gaussian(noise / 300**0.5, 1e-5), rel=0.1)
    assert record.epsilon == pytest.approx(get_epsilon_gaussian(0.1 / 300**0.5, 1e-5))


def test_a_server_optimiser_steps_from_the_noised_mean_at_no_cost(start):
    given = message.FedAvgM(server_learning_rate=3.0)
    record = start(private(sample_rate=0.5, strategy=given)).run_round()
    assert step(record).std() == pytest.approx(3 * NORM / 3, rel=0.02)
    assert record.epsilon == start(private(sample_rate=0.5)).run_round().epsilon
    assert (given.fraction_train, given.current_arrays) == (1, None)
    fed = start(private(sample_rate=1e-9, strategy=message.FedAdagrad(eta=0.01)))
    assert np.median(np.abs(step(fed.run_round()))) == pytest.approx(0.01, rel=1e-3)


class Echo(fedet.Algorithm):
    def start(self, server):
        server.expect["extra"] = np.zeros(40_000)

    def train(self, client):
        client.fit()
        client.send["extra"] = np.zeros(40_000)

    def update(self, server):
        self.mean, self.counts = server.mean["extra"], (server.clients, server.examples)


@pytest.mark.parametrize("options", [{}, SECAGG], ids=["plain", "SecAgg+"])
def test_uploads_share_the_norm_and_the_noise_and_no_count_gets_past(start, options):
    fed = start(private(noise=1e-9), {0: 1}, algorithm=(echo := Echo()), **options)
    fed.fail(1, "drop")
    both = np.concatenate([step(fed.run_round()), echo.mean])
    assert np.linalg.norm(both) == pytest.approx(NORM / 6, rel=1e-2)
    assert both.std() < 0.05 * both.mean()
    assert echo.counts == (6, 6)
    start(private(sample_rate=0.5), algorithm=echo, **options).run_round()
    assert echo.mean.std() == pytest.approx(NORM / 3, rel=0.02)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"clients_per_round": 2}, {"sample_rate": 0.3, "target_clipped_quantile": 0.5}],
    ids=str,
)
def test_a_target_is_reached_in_its_rounds_and_never_passed(sampling):
    strategy = fedet.central_dp(clients=6, clipping_norm=1, target_epsilon=2, rounds=5, **sampling)
    result = fleet.simulate(PARTS, rounds=9, strategy=strategy, dropout_rates=0.3)
    assert [record.updated for record in result.history] == [True] * 5
    assert 1.99 < result.epsilon <= 2


def test_a_run_ends_when_its_budget_does():
    result = fleet.simulate(PARTS, rounds=10, strategy=private(max_epsilon=9))
    assert len(result.history) == 3
    assert result.epsilon == pytest.approx(get_epsilon_gaussian(3**-0.5, 1e-5))
    with pytest.raises(fedet.ConfigError, match="max_epsilon"):
        fleet.simulate(PARTS, strategy=private(max_epsilon=0.1))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("kill_at", range(1, 10))
def test_every_model_that_left_is_paid_for_once_wherever_the_run_dies(
    tmp_path, monkeypatch, kill_at
):
    """The run dies at a request, or just before a file is put in place."""
    seen, events, replace = set(), iter(range(1, 1000)), os.replace

    def maybe_die():
        if next(events) == kill_at:
            raise Killed

    def watch(request, context, call_next):
        seen.add(request.content["arrays"]["head.bias"].data)
        maybe_die()
        return call_next(request, context)

    def run(**options):
        strategy = private(
            1,
            sample_rate=1.0,
            target_clipped_quantile=0.5,
            strategy=message.FedAdam(min_evaluate_nodes=1),
        )
        options |= {"client_tests": PARTS[:1], "mods": [watch], "algorithm": Scaffold()}
        return fleet.simulate(PARTS[:1], rounds=3, strategy=strategy, run_dir=tmp_path, **options)

    monkeypatch.setattr("os.replace", lambda *args, **kw: (maybe_die(), replace(*args, **kw)))
    with pytest.raises(Killed):
        run()
    result = run(resume=True)
    assert len(seen) == 1 + 3
    assert [record.epsilon for record in result.history] == pytest.approx(
        [get_epsilon_gaussian(count**-0.5, 1e-5) for count in (1, 2, 3)]
    )


def test_a_fixed_sample_is_accounted_for_under_a_stock_server():
    strategy = private(3, clients_per_round=2)
    grid = LocalGrid.serving(fleet.app(fleet.partitions(8, 8, 8)), 3)
    strategy.start(grid, fedet.initial_arrays(fleet.program()), 1)
    assert strategy.privacy_spent().epsilon == pytest.approx(
        get_epsilon_gaussian(0.5, 1e-5), rel=1e-12
    )
    with pytest.raises(fedet.ConfigError, match="server_app"):
        private(3, sample_rate=1.0).start(grid, fedet.initial_arrays(fleet.program()), 1)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: private(sample_rate=0), "sample_rate is 0"),
        (lambda: private(sample_rate=1.5), "sample_rate must be a number from 0 to 1"),
        (lambda: private(sample_rate=0.5, clients_per_round=3), "not both"),
        (lambda: private(target_epsilon=1, rounds=3), "either noise_multiplier"),
        (lambda: private(noise=None, target_epsilon=1), "with rounds"),
        (
            lambda: fleet.simulate(PARTS, strategy=private(strategy=message.FedMedian())),
            "only for a mean",
        ),
        (lambda: private(strategy=message.FedAdam(fraction_train=0.1)), "not fraction_train"),
        (lambda: fleet.simulate(strategy=Delegating(private(sample_rate=0.5))), "inside another"),
        (lambda: fleet.simulate(PARTS, strategy=Delegating(flowers_own())), "inside another"),
    ],
)
def test_settings_under_which_epsilon_would_be_false_are_refused(call, text):
    with pytest.raises(fedet.ConfigError, match=text):
        call()


def test_a_sample_that_is_too_small_for_secagg_gets_a_warning():
    with pytest.warns(fedet.FedetWarning, match="With a chance of 63%"):
        fleet.simulate(PARTS, rounds=1, strategy=private(sample_rate=0.3), **SECAGG)


@pytest.mark.parametrize("clients", [2, 60])
def test_a_population_that_is_far_from_those_online_is_refused(clients):
    with pytest.raises(fedet.ConfigError):
        fleet.simulate(PARTS, rounds=1, strategy=private(clients, sample_rate=0.05))


def test_statistics_of_any_scale_get_noise_in_proportion_to_their_reach():
    """One update moves the model by at most 1 / noise_multiplier, in the noise's own units."""
    policy = CentralDP(noise_multiplier=0.01, clipping_norm=NORM, sample_size=100, population=100)
    before = {"weight": np.ones(3), "mean": np.array([0, 5, -2e3]), "var": np.array([1e-3, 1, 4e6])}
    clipping = policy.clipping(before, {"mean": 1.0, "var": 0.0})
    policy.begin(100, 100)

    def flat(tensors):
        return np.concatenate(list(tensors.values()))

    policy.population = None  # Counting so many rounds would take long.
    noise = np.std([flat(policy.release(before, before, clipping, [0])) for _ in range(4000)], 0)
    assert noise[-1] > 1000 * noise[0]
    rng = np.random.default_rng(0)
    for _ in range(100):
        pushed = {
            n: a + rng.normal(size=3) * 10.0 ** rng.uniform(-2, 12) for n, a in before.items()
        }
        shift = (flat(clipping.exactly(before, pushed)[0]) - flat(before)) / 100
        # 4,000 draws give each deviation to within 1.1%, and this is five times that.
        assert np.linalg.norm(shift / noise) < 1.055 / policy.noise_multiplier


@pytest.mark.parametrize("bit", [1000, -1000, [1, 2]], ids=str)
def test_no_client_counts_for_more_than_one_in_the_clipped_share(bit):
    def norm_after(told):
        def app(request, context):
            mod = fleet.on_node(0, lambda content: content["metrics"].update({"norm_bit": told}))
            return mod(request, context, fleet.app())

        strategy = message.DifferentialPrivacyClientSideAdaptiveClipping(
            message.FedAvg(), 0, 3, clipped_count_stddev=0
        )
        fleet.simulate(3, client_app=app, strategy=strategy, rounds=1)
        return strategy.clipping_norm

    assert norm_after(bit) == norm_after(1) != norm_after(0)
