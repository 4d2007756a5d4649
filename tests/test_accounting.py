import json
import subprocess
import sys

import dp_accounting
import pytest

from fedet.accounting import Ledger, Release, noise_for


def reference(*series):
    accountant = dp_accounting.pld.PLDAccountant()
    for noise, rate, count in series:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, count)
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(
    "series",
    [
        [(1.0, 0.001, 1000)],
        [(2.15, 0.034, 1200)],
        [(1.0, 0.3, 1)],
        [(2.0, 1.0, 10)],
        [(30.0, 0.01, 10_000)],
        [(1.0, 0.01, 100), (4.0, 1.0, 2)],
    ],
    ids=str,
)
def test_epsilon_is_that_of_the_pld_accountant(series):
    ledger = Ledger({Release(noise, rate): count for noise, rate, count in series})
    assert ledger.epsilon(1e-5) == pytest.approx(reference(*series), rel=0.01, abs=3e-3)
    assert ledger.delta(ledger.epsilon(1e-5)) == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize("noise", [1e-6, 0.05, 0.2])
def test_hardly_any_noise_gives_a_large_epsilon_and_needs_no_large_table(noise):
    assert 0.5 / noise**2 < Ledger({Release(noise, 0.5): 20}).epsilon(1e-5) < 20 / noise**2


@pytest.mark.parametrize(("epsilon", "rate", "count"), [(0.5, 1.0, 3), (8.0, 0.1, 50)])
def test_the_noise_for_a_budget_is_the_least_that_keeps_it(epsilon, rate, count):
    noise = noise_for(epsilon, 1e-5, sample_rate=rate, count=count)
    assert reference((noise, rate, count)) <= epsilon < reference((0.995 * noise, rate, count))


def test_a_ledger_goes_through_json_and_refuses_a_newer_one():
    ledger = Ledger().plus(Release(1.5, 0.1), 3).plus(Release(2.0)).plus(Release(1.5, 0.1))
    state = json.loads(json.dumps(ledger.state_dict()))
    restored = Ledger.from_state_dict(state)
    assert (len(restored), restored.epsilon(1e-6)) == (5, ledger.epsilon(1e-6))
    with pytest.raises(ValueError, match="version 2"):
        Ledger.from_state_dict(state | {"version": 2})


def test_keeping_a_ledger_imports_no_accountant():
    code = (
        "import sys; from fedet.accounting import Ledger, Release;"
        "Ledger().plus(Release(1.0)).state_dict(); sys.exit('dp_accounting' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
