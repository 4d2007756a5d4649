"""The accountant, against `dp_accounting` and the Gaussian mechanism's exact ε."""

import json
import math

import dp_accounting
import numpy as np
import pytest

from fedet.accounting import Ledger, Release, losses, noise_for

distribution = dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism


def ledger_of(series):
    return Ledger({Release(noise, rate): count for noise, rate, count in series})


def reference(series, delta, step):
    first, *rest = (
        distribution(noise, sampling_prob=rate, value_discretization_interval=step).self_compose(n)
        for noise, rate, n in series
    )
    for part in rest:
        first = first.compose(part)
    return first.get_epsilon_for_delta(delta)


def random_series(seed):
    rng = np.random.default_rng(seed)
    return [
        (rng.uniform(0.7, 4), 10 ** rng.uniform(-1.7, 0), int(10 ** rng.uniform(0, 3)))
        for _ in range(rng.integers(1, 4))
    ]


@pytest.mark.parametrize("delta", [1e-5, 1e-8])
@pytest.mark.parametrize(
    "series",
    [
        [(2.15, 0.034, 1200)],
        [(1.0, 0.3, 1)],
        [(2.0, 1.0, 10)],
        [(0.3, 0.9, 3)],
        [(1.0, 0.01, 100), (4.0, 1.0, 2)],
        *map(random_series, range(6)),
    ],
    ids=lambda series: f"{series[0][0]:.2f}",
)
def test_epsilon_is_that_of_dp_accounting(series, delta):
    epsilon = ledger_of(series).epsilon(delta)
    # The reference rounds up too, by a little less.
    assert 0.9998 < epsilon / reference(series, delta, max(1e-4, epsilon / 50_000)) < 1.005
    assert ledger_of(series).delta(epsilon) == pytest.approx(delta, rel=0.02)


@pytest.mark.parametrize(("noise", "count"), [(0.5, 1), (2.0, 10), (50.0, 10_000)])
def test_the_grid_never_goes_below_the_exact_epsilon(noise, count):
    exact = dp_accounting.get_epsilon_gaussian(noise / math.sqrt(count), 1e-5)
    assert ledger_of([(noise, 1.0, count)]).epsilon(1e-5) == pytest.approx(exact)
    for adding in (False, True):
        on_grid = losses._total(((Release(noise), count),), adding, precise=False).epsilon(1e-5)
        assert exact <= on_grid < 1.002 * exact


@pytest.mark.parametrize("noise", [1e-4, 0.005, 0.03, 0.04])
def test_a_huge_epsilon_is_exact_too(noise):
    exact = dp_accounting.get_epsilon_gaussian(noise, 1e-5)
    assert ledger_of([(noise, 1.0, 1)]).epsilon(1e-5) == pytest.approx(exact)


def test_many_kinds_are_merged_upwards():
    series = [(2 + index / 50, 0.05 + index / 2000, 30) for index in range(30)]
    assert 1 < ledger_of(series).epsilon(1e-5) / reference(series, 1e-5, 1e-3) < 1.03


@pytest.mark.parametrize(
    ("series", "least"),
    [
        ([(0.0, 0.1, 1)], math.inf),
        ([(1e-6, 0.5, 20)], 1e11),
        ([(0.06, 0.5, 10**6)], 1e7),
        ([(1.0, 0.01, 10**12)], 1e7),
        ([(1e9, 1e-9, 1)], 0),
        ([], 0),
    ],
)
def test_extremes_get_a_bound(series, least):
    assert ledger_of(series).epsilon(1e-5) >= least


@pytest.mark.parametrize(
    ("series", "delta"),
    [((1.0, 0.001, 1000), 1e-5), ((30.0, 0.01, 10_000), 1e-5), ((1.0, 0.001, 10_000), 1e-10)],
)
def test_a_small_sample_of_a_large_population_gets_its_credit(series, delta):
    expected = reference([series], delta, 2e-5)
    assert ledger_of([series]).epsilon(delta) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("noise", [1e-6, 0.05, 0.2])
def test_hardly_any_noise_gives_a_large_epsilon_and_needs_no_large_table(noise):
    assert 0.5 / noise**2 < Ledger({Release(noise, 0.5): 20}).epsilon(1e-5) < 20 / noise**2


@pytest.mark.parametrize(("epsilon", "rate", "count"), [(0.5, 1.0, 3), (8.0, 0.1, 50)])
def test_the_noise_for_a_budget_is_the_least_that_keeps_it(epsilon, rate, count):
    noise = noise_for(epsilon, 1e-5, sample_rate=rate, count=count)
    spent, with_less = (reference([(n, rate, count)], 1e-5, 1e-4) for n in (noise, 0.995 * noise))
    assert spent <= epsilon < with_less


def test_a_ledger_goes_through_json_and_refuses_a_newer_one():
    ledger = Ledger().plus(Release(1.5, 0.1), 3).plus(Release(2.0)).plus(Release(1.5, 0.1))
    state = json.loads(json.dumps(ledger.state_dict()))
    restored = Ledger.from_state_dict(state)
    assert (len(restored), restored.epsilon(1e-6)) == (5, ledger.epsilon(1e-6))
    with pytest.raises(ValueError, match="version 2"):
        Ledger.from_state_dict(state | {"version": 2})
