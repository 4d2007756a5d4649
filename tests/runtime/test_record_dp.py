"""DP-SGD in `Trainer.fit`: its samples, its noise, its ε, and what it keeps to itself."""

import math
import os
import subprocess
import sys

import numpy as np
import pandas
import pytest
import torch
from scipy import stats
from torch import nn

import fedet
from fedet import RecordDP, optim
from fedet.runtime.cache import LoadedProgram
from fedet.runtime.entropy import Entropy, gaussian, uniform

ROWS = 40
NOISELESS = RecordDP(clipping_norm=0.5, noise_multiplier=0)
PRIVATE = RecordDP(clipping_norm=0.5, noise_multiplier=1.1)


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 3))
    x, y = torch.randn(ROWS, 6) * torch.rand(ROWS, 1), torch.randint(3, (ROWS,))
    program = fedet.export(model, nn.CrossEntropyLoss(), (x[:8], y[:8]), per_example=True)
    return model, program, (x, y)


@pytest.fixture(scope="module")
def counter():
    """With the rows of an identity matrix as data, the gradient shows who was drawn."""
    example = torch.eye(ROWS)[:4], torch.ones(4, 1)
    model = nn.Linear(ROWS, 1, bias=False)
    return fedet.export(model, lambda out, y: (out / y).mean(), example, per_example=True)


def noised_gradients(program, data, **options):
    seen = []

    def watch(gradients, step):
        seen.append(np.concatenate([gradient.ravel() for gradient in gradients.values()]))
        return gradients

    result = fedet.Trainer(program).fit(data, transform=watch, lr=0, **options)
    return np.array(seen), result


def clipped_mean(model, data, norm, names):
    total = 0
    for x, y in zip(*data, strict=True):
        loss = nn.functional.cross_entropy(model(x[None]), y[None])
        parts = torch.autograd.grad(loss, [model.get_parameter(name) for name in names])
        gradient = torch.cat([part.ravel() for part in parts])
        total = total + gradient * min(1, norm / gradient.norm())
    return (total / len(data[0])).numpy()


@pytest.mark.parametrize("norm", [0.01, 2.0, 1e30])
def test_a_step_is_the_mean_of_clipped_gradients(classifier, norm):
    model, program, data = classifier
    private = RecordDP(clipping_norm=norm, noise_multiplier=0)
    (seen,), result = noised_gradients(program, data, record_dp=private, accumulate=100)
    expected = clipped_mean(model, data, norm, list(model.state_dict()))
    np.testing.assert_allclose(seen, expected, atol=1e-5 * np.abs(expected).max())
    assert (result.spent.sample_rate, result.epsilon) == (1, math.inf)


def test_frozen_parameters_do_not_count_towards_the_norm(classifier):
    model, program, data = classifier
    trainer = fedet.Trainer(program)
    before = trainer.state_dict()
    trainer.fit(data, record_dp=NOISELESS, accumulate=5, lr=1, transform=optim.freeze("0.*"))
    moved = {name: before[name] - after for name, after in trainer.state_dict().items()}
    expected = clipped_mean(model, data, 0.5, ["2.weight", "2.bias"])
    np.testing.assert_allclose([*moved["2.weight"].ravel(), *moved["2.bias"]], expected, atol=1e-6)
    assert not moved["0.weight"].any()


def test_batches_are_poisson_samples_over_the_expected_size(counter):
    data = torch.eye(ROWS), torch.ones(ROWS, 1)
    options = {"record_dp": NOISELESS, "batch_size": 2, "accumulate": 2, "steps": 1500}
    seen, result = noised_gradients(counter, data, **options)
    drawn = seen * 4 / 0.5
    assert set(np.unique(drawn.round(4))) == {0, 1}
    sizes = drawn.sum(1).round()
    assert sizes.min() == 0 and sizes.max() > 8
    assert (sizes.mean(), sizes.var()) == pytest.approx((4, 3.6), rel=0.22)
    assert stats.chisquare(drawn.sum(0)).pvalue > 1e-7
    assert (result.steps, result.spent.sample_rate, result.num_examples) == (1500, 0.1, ROWS)


def test_every_step_has_the_same_noise_even_an_empty_one(classifier):
    _, program, data = classifier
    private = RecordDP(clipping_norm=0.5, noise_multiplier=100)
    seen, _ = noised_gradients(program, data, record_dp=private, batch_size=1, steps=30)
    np.testing.assert_allclose(seen.std(1), 50, rtol=0.2)
    assert seen.std() == pytest.approx(50, rel=0.04)


def test_no_seed_repeats_the_samples_or_the_noise(counter):
    data = torch.eye(ROWS), torch.ones(ROWS, 1)
    for options in ({"record_dp": NOISELESS}, {"record_dp": PRIVATE, "accumulate": 10}):
        runs = []
        for _ in range(2):
            np.random.seed(0), torch.manual_seed(0)
            runs.append(noised_gradients(counter, data, seed=0, shuffle=False, **options)[0])
        assert not np.array_equal(*runs)


def test_the_noise_is_gaussian_and_independent():
    noise = np.zeros(2**21 + 1, np.float32)
    Entropy().add_noise([noise[:100], noise[100:]], 3.0)
    assert stats.kstest(noise[::7] / 3, "norm").pvalue > 1e-7
    assert 70 < (np.abs(noise) > 12).sum() < 210
    first, second = noise[:-1].reshape(-1, 2, 2**14).transpose(1, 0, 2).reshape(2, -1)
    assert abs(np.corrcoef(first**2, second**2)[0, 1]) < 0.006
    assert noise[-1]


def test_epsilon_is_known_beforehand_and_agrees_with_opacus(classifier):
    from opacus.accountants import PRVAccountant

    _, program, data = classifier
    trainer, options = fedet.Trainer(program), {"record_dp": PRIVATE, "epochs": 4}
    planned, result = trainer.spending(data, **options), trainer.fit(data, **options)
    assert planned == result.spent
    accountant = PRVAccountant()
    accountant.history = [(1.1, 0.2, 20)]
    assert result.epsilon == pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)
    assert trainer.fit(data, should_stop=lambda: True, **options).spent.steps == 1
    assert trainer.fit(data).epsilon is None


def test_a_target_finds_the_noise(classifier):
    _, program, data = classifier
    private = RecordDP(clipping_norm=1, target_epsilon=2)
    assert 1.99 < fedet.Trainer(program).fit(data, record_dp=private).epsilon <= 2
    shared = RecordDP(clipping_norm=1, target_epsilon=2, rounds=5)
    noise = shared.spending(sample_rate=0.2, steps=1).noise_multiplier
    assert noise == private.spending(sample_rate=0.2, steps=5).noise_multiplier


def test_neither_the_result_nor_a_transform_learns_more_than_the_noised_gradient(classifier):
    _, program, data = classifier
    trainer, losses = fedet.Trainer(program), []

    def watch(gradients, step):
        losses.append(step.loss)
        return gradients

    result = trainer.fit(data, record_dp=PRIVATE, transform=watch, optimizer="adam")
    assert np.isnan([result.loss, *losses]).all()
    with pytest.raises(fedet.ConfigError, match="gradients_at"):
        trainer.fit(data, record_dp=PRIVATE, transform=lambda _, step: step.gradients_at({}))


def test_the_plain_draws_have_their_distributions():
    assert stats.kstest(gaussian((100, 50), 3.0).ravel(), "norm", (0, 3)).pvalue > 1e-9
    assert stats.kstest(uniform(5000), "uniform").pvalue > 1e-9


def test_epsilon_covers_all_of_a_trainers_steps_and_a_target_caps_them(classifier):
    _, program, data = classifier
    whole = fedet.Trainer(program).spending(data, epochs=3, record_dp=PRIVATE).epsilon
    trainer = fedet.Trainer(program)
    assert [trainer.fit(data, record_dp=PRIVATE).epsilon for _ in range(3)][-1] == whole
    rest = RecordDP(clipping_norm=0.5, target_epsilon=whole + 1)
    assert whole + 0.95 < trainer.fit(data, record_dp=rest).epsilon <= whole + 1

    trainer, shared = fedet.Trainer(program), RecordDP(clipping_norm=1, target_epsilon=2, rounds=2)
    first, second = (trainer.fit(data, record_dp=shared) for _ in range(2))
    assert first.spent == second.spent
    assert first.epsilon < 1.98 < second.epsilon <= 2
    state = trainer.state_dict()
    with pytest.raises(fedet.ConfigError, match="rounds="):
        trainer.fit(data, record_dp=shared)
    np.testing.assert_equal(trainer.state_dict(), state)
    for _ in range(2):  # Clients take turns on this one, and each has a ledger of its own.
        with LoadedProgram.of(program).use({}) as trainer:
            assert trainer.fit(data, record_dp=shared).epsilon == first.epsilon


def test_a_function_of_the_batch_cannot_carry_one_example_into_another(counter):
    frame = pandas.DataFrame(np.eye(ROWS)).assign(label=1.0)
    data = fedet.data.table(frame, y=["label"], transform=lambda x: x + x.sum(0))
    (seen,), _ = noised_gradients(counter, data, record_dp=NOISELESS, accumulate=10)
    np.testing.assert_allclose(seen, 0.5 / ROWS, rtol=1e-5)


def test_an_example_with_no_finite_gradient_counts_as_zero(counter):
    y = torch.ones(ROWS, 1)
    y[5] = 0
    with pytest.warns(fedet.FedetWarning, match="counted as zero"):
        (seen,), _ = noised_gradients(
            counter, (torch.eye(ROWS), y), record_dp=NOISELESS, accumulate=10
        )
    np.testing.assert_allclose(seen, y[:, 0] * 0.5 / ROWS, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one"),
        ({"noise_multiplier": 1, "target_epsilon": 1}, "exactly one"),
        ({"noise_multiplier": -1}, "noise_multiplier"),
        ({"noise_multiplier": math.nan}, "noise_multiplier"),
        ({"noise_multiplier": 1, "clipping_norm": 0}, "clipping_norm"),
        ({"noise_multiplier": 1, "delta": 1}, "delta"),
        ({"noise_multiplier": 1, "rounds": 3}, "rounds"),
        ({"target_epsilon": 0}, "target_epsilon"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(fedet.ConfigError, match=message):
        RecordDP(**{"clipping_norm": 1} | settings)


def test_an_ordinary_program_is_refused(classifier):
    model, _, data = classifier
    trainer = fedet.Trainer(fedet.export(model, nn.CrossEntropyLoss(), data))
    with pytest.raises(fedet.ConfigError, match="per_example=True"):
        trainer.fit(data, record_dp=PRIVATE)


def test_a_private_fit_needs_neither_torch_nor_the_accountant(classifier, tmp_path):
    _, program, (x, y) = classifier
    program.save(tmp_path / "model.pte")
    np.savez(tmp_path / "data", x=x, y=y)
    script = (
        "import sys, numpy, fedet; data = numpy.load('data.npz');"
        "private = fedet.RecordDP(clipping_norm=1, noise_multiplier=1);"
        "fedet.Trainer(fedet.load('model.pte')).fit((data['x'], data['y']), record_dp=private);"
        "assert not {'torch', 'scipy', 'dp_accounting'} & set(sys.modules)"
    )
    lean = os.environ | {"FEDET_RUNTIME": "lean"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=lean, check=True, timeout=300)
