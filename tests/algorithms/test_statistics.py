"""Statistics against NumPy's on the pooled rows."""

import functools

import numpy as np
import pytest
import torch
from flwr.server import strategy as legacy
from torch import nn

import fedet
from fedet.algorithms import FedBuff, Statistics
from tests import fleet

LOW, HIGH = [0, 1900, -1, 0], [100_000, 2100, 1, 1]


def sites(*sizes):
    """An income, a year that hardly varies, a tiny quantity and a constant. The sites differ."""
    parts = []
    for site, size in enumerate(sizes):
        rng = np.random.default_rng(site)
        x = rng.normal([50_000 + 50 * size, 2000, 0, 0.1], [3000, 0.01, 1e-9, 0], (size, 4))
        parts.append((x.astype(np.float32), rng.integers(2 + (size > 20), size=size)))
    return parts


def pooled(parts):
    x, y = map(np.concatenate, zip(*parts, strict=True))
    return x.astype(float), y


def found(parts, algorithm=None, **options):
    return fleet.simulate(parts, algorithm=algorithm or Statistics(), rounds=None, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"secagg": fedet.SecAgg()},
        {"secagg": fedet.SecAgg(), "algorithm": Statistics(low=LOW, high=HIGH)},
        {"weighting": "uniform", "compression": "int8", "strategy": legacy.FedMedian()},
    ],
    ids=["plain", "secagg", "range", "other settings"],
)
def test_they_are_those_of_the_pooled_rows(tmp_path, options):
    parts = sites(1, 19, 700)
    result, (x, y) = found(parts, run_dir=tmp_path, **options), pooled(parts)
    for state in (result.server_state, fedet.load_run(tmp_path).server_state):
        assert state["count"] == len(y)
        assert state["label_counts"].tolist() == np.bincount(y).tolist()
        np.testing.assert_allclose(state["mean"], x.mean(axis=0), rtol=1e-12, atol=1e-20)
        np.testing.assert_allclose(state["std"], x.std(axis=0), rtol=1e-5)
    assert len(result.history) == 1
    fleet.assert_same(result.state_dict, fleet.state_of(fleet.mlp()))


def private(clients, noise, norm=1.0):
    return fedet.central_dp(clients=clients, clipping_norm=norm, noise_multiplier=noise)


@pytest.mark.parametrize(("secagg", "norm"), [(None, 0.01), (fedet.SecAgg(), 30.0)])
def test_under_dp_nothing_but_the_noise_moves_them(secagg, norm):
    parts = sites(3, 16, 19, 300)
    options = {"strategy": private(4, 1e-6, norm), "secagg": secagg}
    result, (x, y) = found(parts, Statistics(LOW, HIGH), **options), pooled(parts)
    state = result.server_state
    assert (state["count"], state["label_counts"].tolist()) == (len(y), np.bincount(y).tolist())
    np.testing.assert_allclose(state["mean"][:2], x.mean(axis=0)[:2], rtol=1e-3)
    assert state["std"][0] == pytest.approx(x[:, 0].std(), rel=0.02)
    fleet.assert_same(result.state_dict, fleet.state_of(fleet.mlp()))


def test_under_dp_they_have_noise_and_a_value_out_of_range_counts_as_its_end():
    parts = sites(*[12] * 200)
    parts[0][0][:, 0] = 1e12
    result = found(parts, Statistics(LOW, HIGH), strategy=private(200, 1.0))
    state = result.server_state
    assert result.epsilon == pytest.approx(4.38, abs=0.01)
    assert state["count"] == pytest.approx(2400, rel=0.1)
    assert state["mean"][0] == pytest.approx(50_850, abs=8000)  # Six times the noise.
    assert state["mean"][2] != pytest.approx(0, abs=1e-8)
    assert state["std"].min() > 0


def test_statistics_that_the_noise_drowns_come_with_a_warning():
    with pytest.warns(fedet.FedetWarning, match="drowns"):
        found(sites(5, 5), Statistics(LOW, HIGH), strategy=private(2, 100.0))


@pytest.mark.parametrize(
    ("algorithm", "options", "words"),
    [
        (Statistics(), {"strategy": private(3, 1.0)}, "low= and high="),
        (Statistics([0, 0], 1), {}, r"shape \(4,\)"),
        (Statistics(), {"strategy": FedBuff()}, "twice"),
        (Statistics(1, 0), {}, "above high"),
        (Statistics(), {"local_dp": fedet.LocalDP(clipping_norm=1, epsilon=1)}, "local or record"),
        (Statistics(), {"secagg": fedet.SecAgg(flower_masks=True)}, "Flower's masks"),
    ],
)
@pytest.mark.filterwarnings("ignore::fedet.FedetWarning")
def test_what_could_not_be_right_is_refused(algorithm, options, words):
    with pytest.raises(fedet.FedetError, match=words):
        found(fleet.partitions(), algorithm, **options)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, a, b):
        return self.layer(a)[:, 0] + b


@functools.cache
def two_inputs():
    return fedet.export(
        TwoInputs(), nn.MSELoss(), ((torch.rand(8, 4), torch.rand(8)), torch.rand(8))
    )


@pytest.mark.parametrize("binary", [True, False])
def test_several_inputs_go_by_name_and_only_classes_are_counted(binary):
    x, y = fleet.examples(30)
    data = (x, x[:, 0]), (y > 0) * np.float32(1) if binary else x[:, 1]
    options = {"algorithm": Statistics(), "workers": 0, "progress": False}
    state = fedet.simulate(two_inputs(), [data, data], **options).server_state
    assert state["std"]["x.1"] == pytest.approx(x[:, 0].std())
    assert state["mean"]["x.0"] == pytest.approx(x.astype(float).mean(axis=0))
    expected = [2 * (y == 0).sum(), 2 * (y > 0).sum()] if binary else []
    assert list(state.get("label_counts", [])) == expected


def test_devices_go_on_serving_their_model(tmp_path):
    device, data = fedet.Device(tmp_path), fleet.examples(10)

    def run(**options):
        client = fedet.ExecuTorchClient(fleet.program(), data, device=device)
        fleet.simulate(2, client_fn=lambda _: client, rounds=1, **options)
        return device.latest_model().state_dict()

    fleet.assert_same(run(), run(algorithm=Statistics()))
