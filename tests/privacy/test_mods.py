"""Flower's privacy mods protect under either API, whichever they were written for."""

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as message_mods
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from flwr.supercore import differential_privacy
from torch import nn

import fedet
from fedet.client.mods import read_mods
from fedet.wire.arrays import from_record, to_record
from tests import fleet

FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
MODS = pytest.mark.parametrize("mods", [legacy_mods, message_mods], ids=["legacy", "message"])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = fleet.normed(), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.body(x) * self.scale


@MODS
def test_local_dp_noises_a_scalar_of_a_whole_state_dict(mods):
    app = fleet.app(build=Scaled, mods=[mods.LocalDpMod(1.0, 1e9, 1.0, 1e-5)])
    reply = fleet.ask(app, RecordDict({"arrays": to_record(fleet.state_of(Scaled()))}))
    scale = from_record(reply.content["arrays"])["scale"]
    assert scale.shape == ()
    assert abs(scale) > 10


@FAMILIES
@MODS
def test_local_dp_clips_under_either_api(federation, family, mods):
    app = fleet.app(mods=[mods.LocalDpMod(1e-2, 0.0, 1e12, 1e-5)])
    fed = federation(app, fleet.program(), strategy=family.FedAvg(), config={"lr": 1.0})
    norms = [differential_privacy.get_norm(u.values()) for u in fed.run_round().updates.values()]
    assert norms == pytest.approx([1e-2] * 3, rel=1e-3)


def test_local_dp_has_flowers_own_amount_of_noise():
    zeros = ndarrays_to_parameters([np.zeros(200_000)])
    noised = differential_privacy.add_localdp_gaussian_noise_to_params(zeros, 3.0, 2.0, 1e-4)
    settings = read_mods([legacy_mods.LocalDpMod(1.0, 3.0, 2.0, 1e-4)])[0].local_dp
    assert settings.stddev == pytest.approx(parameters_to_ndarrays(noised)[0].std(), rel=0.02)


@FAMILIES
@MODS
def test_a_clipping_mod_evaluates_and_insists_on_a_norm(family, mods):
    options = {"mods": [mods.fixedclipping_mod], "client_tests": fleet.partitions(), "rounds": 1}
    wrapper = family.DifferentialPrivacyClientSideFixedClipping(family.FedAvg(), 0.0, 0.1, 3)
    assert fleet.simulate(strategy=wrapper, **options).history[0].failures == ()
    with pytest.raises(fedet.FedetError, match="names no clipping_norm"):
        fleet.simulate(strategy=family.FedAvg(), **options)


def test_secagg_mod_requires_secagg():
    options = {"mods": [legacy_mods.secagg_mod], "rounds": 1}
    assert fleet.simulate(secagg=fedet.SecAgg(), **options).history[0].failures == ()
    with pytest.raises(fedet.FedetError, match=r"requires SecAgg\+"):
        fleet.simulate(**options)


class Replaced(message_mods.LocalDpMod):
    def __call__(self, *args):
        return super().__call__(*args)


@pytest.mark.parametrize(
    ("mods", "text"),
    [
        (legacy_mods.secagg_mod, "must be a list"),
        (["secagg"], "must be a list"),
        ([message_mods.LocalDpMod(1, 1, 1, 1e-5)] * 2, "set twice"),
        ([message_mods.LocalDpMod(1, 1, 0, 1e-5)], "epsilon is 0"),
        ([Replaced(1, 1, 1, 1e-5)], "Replaced replaces"),
    ],
)
def test_mods_that_cannot_work_are_refused(mods, text):
    with pytest.raises(fedet.ConfigError, match=text):
        fleet.app(mods=mods)


def test_a_local_dp_mod_whose_sensitivity_is_too_small_gets_the_noise_of_its_epsilon():
    settings = read_mods([legacy_mods.LocalDpMod(1.0, 0.1, 2.0, 1e-4)])[0].local_dp
    assert settings.stddev == fedet.LocalDP(clipping_norm=1, epsilon=2, delta=1e-4).stddev
