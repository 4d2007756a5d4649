"""Running the model at other weights, which must leave no trace in the live state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedet
from fedet.runtime import bindings


@pytest.fixture(scope="module")
def noisy():
    """A program with dropout and running statistics, and data with a last batch of one row."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    x, y = torch.randn(33, 5), torch.randint(0, 3, (33,))
    return fedet.export(model, nn.CrossEntropyLoss(), (x[:8], y[:8])), (x.numpy(), y.numpy())


def assert_equal(actual, expected):
    np.testing.assert_equal(dict(actual), dict(expected))


@pytest.mark.parametrize("size", [32, 7])
def test_the_mean_gradient_of_a_data_set(case, trainer, size):
    model, bias = copy.deepcopy(case.model), np.arange(4.0)
    model[4].bias.data = torch.tensor(bias, dtype=torch.float32)
    case.loss(model(case.x), case.y).backward()
    expected = {n: p.grad.numpy() for n, p in model.named_parameters() if p.requires_grad}
    start = trainer.state_dict()
    actual = trainer.gradients(case.data(), weights={"4.bias": bias}, batch_size=size)
    case.assert_close(actual, expected, 1e-5)
    assert_equal(trainer.weights, start)


def test_gradients_leave_the_buffers_and_skip_what_pytorch_refuses(noisy):
    trainer, (x, y) = fedet.Trainer(noisy[0]), noisy[1]
    start = trainer.state_dict()
    with pytest.warns(fedet.FedetWarning, match="short last batch"):
        gradients = trainer.gradients((x, y))
    assert_equal(gradients, trainer.gradients((x[:32], y[:32])))
    assert_equal(trainer.weights, start)


@pytest.mark.parametrize(
    ("options", "steps", "skipped"),
    [({"epochs": 2}, 8, 2), ({"epochs": 2, "accumulate": 3}, 4, 2), ({"steps": 5}, 5, 1)],
)
def test_a_skipped_batch_is_no_step(noisy, options, steps, skipped):
    with pytest.warns(fedet.FedetWarning, match="short last batch"):
        fit = fedet.Trainer(noisy[0]).fit(noisy[1], shuffle=False, **options)
    assert (fit.steps, fit.skipped, fit.num_examples) == (steps, skipped, 32)


def test_other_weights_give_what_loading_them_would(noisy):
    (program, data), bias = noisy, np.arange(3.0)
    trained, trainer = fedet.Trainer(program), fedet.Trainer(program)
    start = trainer.state_dict()
    trained.fit(data, lr=0.5, drop_last=True)
    assert trainer.evaluate(data, weights=trained.weights) == trained.evaluate(data)
    assert np.array_equal(
        trainer.predict(data[0], weights=trained.weights), trained.predict(data[0])
    )
    trained.load_state_dict(start | {"3.bias": bias})
    assert trainer.evaluate(data, weights={"3.bias": bias}) == trained.evaluate(data)
    assert_equal(trainer.weights, start)
    with pytest.raises(fedet.StateError, match="head is not in the program"):
        trainer.predict(data[0], weights={"head": bias})


@pytest.mark.parametrize("accumulate", [1, 3])
def test_calls_from_inside_fit_leave_no_trace(noisy, accumulate):
    program, (x, y) = noisy[0], (array[:30] for array in noisy[1])
    plain, busy = fedet.Trainer(program), fedet.Trainer(program)
    start = busy.state_dict()
    teacher = busy.predict(x)

    def look_around():
        assert np.array_equal(busy.predict(x, weights=start), teacher)
        busy.evaluate((x, y), weights=start)
        busy.gradients((x[:5], y[:5]), weights=start)

    class Curious(list):
        def __getitem__(self, index):
            look_around()
            return super().__getitem__(index)

    def transform(gradients, step):
        step.gradients_at({name: 2 * weight for name, weight in step.weights.items()})
        assert_equal(step.gradients_at({}), gradients)  # The dropout masks are the same.
        look_around()
        return gradients

    options = {"lr": 0.1, "momentum": 0.9, "accumulate": accumulate, "seed": 0}
    plain.fit((x, y), **options)
    for extra in ({}, {"transform": transform}):
        busy.load_state_dict(start)
        busy.fit(Curious(zip(x, y, strict=True)), **options, **extra)
        assert_equal(busy.weights, plain.weights)


def test_views_follow_training_and_outlive_their_trainer(case):
    trainer = fedet.Trainer(case.program, threads=1)
    views = trainer.weights
    trainer.fit(case.data())
    state = trainer.state_dict()
    bindings.set_thread_count(2)
    trainer.fit(case.data())
    del trainer
    fedet.Trainer(case.program, threads=1).fit(case.data(), lr=1)
    assert_equal(views, state)
