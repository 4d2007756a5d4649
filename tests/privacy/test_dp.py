import flwr.clientapp.mod
import numpy as np
import pytest
from flwr.app import RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.privacy import dp
from fedet.wire.arrays import from_record, to_record
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, normed
from tests.privacy.support import pushing, wide

FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
SIDES = pytest.mark.parametrize("side", ["Server", "Client"])


EQUAL = fleet.partitions(10, 10, 10)
PARAMETERS = [name for name, tensor in normed().named_parameters() if tensor.requires_grad]


def wrap(family, side, noise, norm, inner=None, sampled=3):
    wrapper = getattr(family, f"DifferentialPrivacy{side}SideFixedClipping")
    return wrapper(inner or family.FedAvg(), noise, norm, sampled)


class Delegating(message.FedAvg):
    """A user's wrapper, with its own name for the strategy inside."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def configure_train(self, *args):
        return self.inner.configure_train(*args)

    def aggregate_train(self, *args):
        return self.inner.aggregate_train(*args)


class Noising(message.FedAvg):
    def aggregate_train(self, *args):
        record, metrics = super().aggregate_train(*args)
        noised = {n: a + np.random.normal(size=a.shape) for n, a in from_record(record).items()}
        return to_record(noised), metrics


def norm(tensors):
    return np.linalg.norm(np.concatenate([np.ravel(array) for array in tensors.values()]))


def moved(record):
    return {name: array - record.before[name] for name, array in record.after.items()}


@FAMILIES
@SIDES
def test_every_tensor_is_clipped(federation, family, side):
    options = {"app": fleet.app(), "program": fleet.program(), "config": IN_ORDER}
    updates = federation(**options).run_round().updates
    assert min(map(norm, updates.values())) > 0.05
    expected = {
        name: np.average(
            [update[name] * 0.05 / norm(update) for update in updates.values()], 0, (10, 19, 36)
        )
        for name in updates[0]
    }
    record = federation(strategy=wrap(family, side, 0.0, 0.05), **options).run_round()
    assert_close(moved(record), expected, 1e-6)


@FAMILIES
@SIDES
def test_a_zero_update_of_a_whole_state_dict_is_noised(federation, family, side):
    model = normed()
    fed = federation(
        fleet.app(EQUAL, normed, personal="bn.*"),
        fleet.program(normed),
        strategy=wrap(family, side, 1.0, 1.0),
        initial=model.state_dict(),
        personal="bn.*",
        config={"lr": 0.0},
    )
    changes = moved(fed.run_round())
    assert all(changes[name].all() for name in ("first.weight", "head.bias"))


def test_epsilon_holds_even_if_a_client_does_not_clip(federation):
    strategy = fedet.central_dp(
        clients=3, noise_multiplier=1e-6, clipping_norm=0.01, clip_on_clients=True
    )
    app = fleet.pytorch_app(fleet.mlp, fleet.partitions(), legacy=False)
    record = federation(app, fleet.program(), strategy=strategy).run_round()
    assert min(map(norm, record.updates.values())) > 0.05
    assert 0 < norm(moved(record)) <= 0.01


@FAMILIES
def test_buffers_that_a_wrapped_optimiser_averages_are_still_clipped_and_noised(federation, family):
    def change(noise):
        arrays = fedet.initial_arrays(fleet.program(normed)).to_numpy_ndarrays()
        options = {"initial_parameters": ndarrays_to_parameters(arrays)} if family is legacy else {}
        strategy = wrap(family, "Server", noise, 1e-3, family.FedAdam(**options))
        fed = federation(fleet.app(EQUAL, normed), fleet.program(normed), strategy=strategy)
        return np.linalg.norm(moved(fed.run_round())["bn.running_mean"])

    assert 0 < change(0.0) < 1
    assert change(1e6) > 1


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: fedet.central_dp(clients=3, noise_multiplier=1, clipping_norm=1), "spent ε"),
        (
            lambda: legacy.DifferentialPrivacyClientSideAdaptiveClipping(legacy.FedAvg(), 0, 3),
            "clipping norm",
        ),
    ],
)
def test_a_used_wrapper_is_refused(build, text):
    strategy = build()
    fleet.simulate(strategy=strategy)
    with pytest.raises(fedet.ConfigError, match=f"already run.*{text}"):
        fleet.simulate(strategy=strategy)


def test_a_frozen_infinity_travels_but_cannot_switch_clipping_off():
    initial = fleet.state_of(normed()) | {"frozen.bias": np.full(4, -np.inf, np.float32)}
    assert fleet.simulate(build=normed, initial=initial, compression="int8").history[-1].updated
    options = {"build": normed, "initial": initial, "rounds": 1}
    state = fleet.simulate(strategy=wrap(message, "Server", 0, 1e-3), **options).state_dict
    assert 0 < norm({name: state[name] - initial[name] for name in PARAMETERS}) <= 1e-3


@FAMILIES
def test_adaptive_clipping_on_clients_learns_its_norm(family):
    strategy = family.DifferentialPrivacyClientSideAdaptiveClipping(family.FedAvg(), 0.0, 3, 1e-3)
    fleet.simulate(strategy=strategy)
    assert strategy.clipping_norm == pytest.approx(1e-3 * np.exp(0.2 * 0.5 * 2))
    with pytest.raises(fedet.ConfigError, match="inside another"):
        fleet.simulate(strategy=Delegating(strategy))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"strategy": wrap(legacy, "Server", 1.0, 1.0)},
        lambda: {"strategy": wrap(message, "Client", 1.0, 1.0)},
        lambda: {"strategy": Noising()},
        lambda: {"local_dp": fedet.LocalDP(clipping_norm=1, epsilon=50)},
        lambda: {"mods": [flwr.clientapp.mod.LocalDpMod(1, 1, 50, 1e-5)]},
    ],
)
def test_no_seed_makes_the_noise_predictable(options):
    results = []
    for _ in range(2):
        np.random.seed(0)
        results.append(fleet.simulate(EQUAL, rounds=1, seed=0, **options()))
        assert np.random.rand() == np.random.RandomState(0).rand()
    assert not np.array_equal(*(result.state_dict["body.weight"] for result in results))
    assert results[0].epsilon is None


@pytest.mark.parametrize("epsilon", [0.1, 1, 8, 50])
def test_local_noise_is_what_the_reference_accountant_asks_for(epsilon):
    from dp_accounting import get_sigma_gaussian

    settings = fedet.LocalDP(clipping_norm=0.5, epsilon=epsilon, delta=1e-6)
    assert settings.stddev == pytest.approx(get_sigma_gaussian(epsilon, 1e-6), rel=1e-6)


def test_local_dp_spends_its_epsilon_on_two_opposite_updates(federation):
    from dp_accounting import get_epsilon_gaussian

    def sent(settings, push):
        app = fleet.app(build=wide, local_dp=settings, mods=[pushing({0: push})])
        update = federation(app, fleet.program(wide), clients=2).run_round().updates[0]
        return np.concatenate([array.ravel() for array in update.values()])

    faint, real = (fedet.LocalDP(clipping_norm=0.5, epsilon=e) for e in (1e12, 2))
    sensitivity = np.linalg.norm(sent(faint, 1) - sent(faint, -1))
    noise = sent(real, 0).std()
    assert get_epsilon_gaussian(noise / sensitivity, 1e-5) == pytest.approx(2, rel=0.03)


def test_local_dp_clips_and_noises_each_value_and_scalars_too():
    settings = fedet.LocalDP(clipping_norm=1, epsilon=2)
    before = {"big": np.zeros(200_000, np.float32), "scalar": np.array(0)}
    noised = settings.apply(before, {"big": before["big"], "scalar": np.array([1e6], np.float32)})
    assert noised["big"].std() == pytest.approx(settings.stddev, rel=0.02)
    assert 0 < abs(noised["scalar"][0] - 1) < 8 * settings.stddev


@FAMILIES
def test_local_dp_covers_either_api(federation, family):
    app = fleet.app(build=normed, local_dp=fedet.LocalDP(clipping_norm=1, epsilon=1))
    record = federation(app, fleet.program(normed), strategy=family.FedAvg()).run_round()
    assert min(map(norm, record.updates.values())) > 20
    assert record.after["bn.running_var"].min() >= 0
    assert "requires local DP" in fleet.ask(app, RecordDict(), "get_parameters").error.reason


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: fedet.LocalDP(clipping_norm=1, epsilon=0), "epsilon is 0"),
        (lambda: fedet.LocalDP(clipping_norm=1, epsilon=1, delta=1), "delta is 1"),
        (lambda: fedet.central_dp(clients=3, noise_multiplier=0, clipping_norm=1), "noise_mult"),
        (
            lambda: fedet.central_dp(
                clients=3, clients_per_round=2.0, noise_multiplier=1, clipping_norm=1
            ),
            "clients_per_round must be a whole number from 1 to 3",
        ),
        (lambda: fleet.simulate(strategy=wrap(legacy, "Client", 1, 1), compression="topk"), "Clip"),
    ],
)
def test_settings_that_would_not_protect_are_refused(call, text):
    with pytest.raises(fedet.ConfigError, match=text):
        call()


def test_rounding_takes_no_clipped_update_beyond_the_norm():
    before = {"mean": np.full(100, 5000, np.float32)}
    for push in (1, -1):
        clipped, _ = dp.Clipping(0.008).rounded(before, {"mean": before["mean"] + push})
        assert 0.004 < dp.distance(before, clipped) <= 0.008


@pytest.mark.parametrize("inner", [message.Krum, Noising])
def test_noise_for_a_mean_is_not_put_on_another_result(inner):
    with pytest.raises(fedet.ConfigError, match="enough only for a mean"):
        fleet.simulate(EQUAL, strategy=wrap(message, "Server", 1.0, 0.1, inner()))


@FAMILIES
@SIDES
def test_under_noise_no_client_weighs_more_than_another(federation, family, side):
    options = {"app": fleet.app(fleet.partitions(10, 10, 400)), "program": fleet.program()}
    updates = federation(config=IN_ORDER, **options).run_round().updates.values()
    expected = {
        name: np.mean([update[name] * 0.01 / norm(update) for update in updates], 0)
        for name in fleet.state_of(fleet.mlp())
    }
    fed = federation(strategy=wrap(family, side, 1e-9, 0.01), config=IN_ORDER, **options)
    assert_close(moved(fed.run_round()), expected, 1e-6)


def test_large_running_statistics_leave_the_parameters_most_of_the_norm():
    before = {"w": np.zeros(4), "mean": np.zeros(4)}
    after = {"w": np.full(4, 3.0), "mean": np.full(4, 1e6)}
    clipped, _ = dp.Clipping(1.0, {"mean": 1.0}).exactly(before, after)
    assert np.linalg.norm(clipped["w"]) == pytest.approx(0.9**0.5)
    assert norm(clipped) == pytest.approx(1)
