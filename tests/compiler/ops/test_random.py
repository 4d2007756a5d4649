import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedet
from tests.compiler.support import Lambda, check_function, check_layer, few

KINDS = [nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout, nn.FeatureAlphaDropout]


@few(10)
@given(st.sampled_from(KINDS), st.sampled_from([0.3, 0.1, 0.8, 0.0]), st.booleans(), st.booleans())
def test_dropout_with_shared_masks(kind, p, inplace, optimize):
    shape = (4, 3) if kind is nn.Dropout1d else (4, 3, 2)
    check_layer(kind(p, inplace), shape, optimize=optimize)


def test_noise_that_the_model_draws_itself():
    def function(x):
        keep = x.new_empty(x.shape[0], 1).bernoulli_(0.7)
        return x * keep + torch.randn_like(x) * x.exp() + torch.rand(3)

    check_function(function, (3,))


SAMPLERS = {
    "normal": (lambda x: torch.normal(x * 0 + 1, 2.0), 1, 2),
    "normal of a size": (lambda x: torch.normal(1.0, 2.0, x.shape), 1, 2),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
    "randint": (lambda x: torch.randint(2, 5, x.shape), 3, (2 / 3) ** 0.5),
    "randperm": (lambda x: torch.randperm(x.shape[0])[:, None].expand_as(x), 1.5, 1.25**0.5),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_have_pytorchs_distributions(name):
    """The check against eager shares these formulas, so it cannot vouch for them."""
    sample, mean, deviation = SAMPLERS[name]
    model = Lambda(lambda m, x: sample(x) * m.one, one=nn.Parameter(torch.ones(())))
    x = torch.zeros(4, 4000)
    drawn = fedet.Trainer(fedet.export(model, nn.MSELoss(), (x, x))).predict(x)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), rel=0.04)


def test_dropout_is_scaled_fresh_seeded_and_off_in_eval():
    model = nn.Sequential(nn.Linear(1, 2000), nn.Dropout(0.25))
    x, y = torch.ones(2, 1), torch.zeros(2, 2000)
    program = fedet.export(model, nn.MSELoss(), (x, y))
    trainer, plain = fedet.Trainer(program), model[0](x).detach().numpy()
    np.testing.assert_allclose(trainer.predict(x), plain, atol=1e-6)

    trainer.forward_backward(x, y)
    first = trainer.outputs[1]
    assert 0.22 < np.mean(first == 0) < 0.28
    np.testing.assert_allclose(first[first != 0], plain[first != 0] / 0.75, atol=1e-6)
    trainer.forward_backward(x, y)
    assert not np.array_equal(trainer.outputs[1] == 0, first == 0)

    losses = [fedet.Trainer(program).fit((x, y), seed=seed).loss for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]
