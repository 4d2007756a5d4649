"""State, single steps, evaluation, and what bad input does."""

import copy

import numpy as np
import pytest
import torch
from executorch.extension.training import TrainingModule

import fedet
from fedet.runtime import bindings


def test_weights_written_before_the_first_step_reach_training_and_eval(case, trainer):
    assert isinstance(trainer._session.module, TrainingModule) != bindings.is_lean()
    assert list(trainer.state_dict()) == ["0.weight", "0.bias", "4.weight", "4.bias"]
    model = copy.deepcopy(case.model)
    state = {name: torch.randn(array.shape) for name, array in trainer.state_dict().items()}
    trainer.load_state_dict(state)
    model.load_state_dict(state, strict=False)
    trainer.state_dict()["0.bias"][:] = 9  # A copy.

    output = model(case.x[:7])
    loss = case.loss(output, case.y[:7])
    loss.backward()
    assert trainer.forward_backward(*case.data(7)) == pytest.approx(loss.item(), rel=1e-5)
    case.assert_close(
        trainer.named_gradients(), {n: model.get_parameter(n).grad.numpy() for n in state}
    )
    np.testing.assert_allclose(trainer.outputs[1], output.detach(), atol=1e-5)
    np.testing.assert_allclose(trainer.predict(case.x), model(case.x).detach(), atol=1e-5)


@pytest.mark.parametrize("count", [1, 33, 70])
def test_evaluate_counts_each_example_once(case, trainer, count):
    output, y = case.model(case.x[:count]).detach(), case.y[:count]
    metrics = {"largest": lambda output, y: np.median(output[np.arange(len(y)), y])}
    assert trainer.evaluate(case.data(count), metrics=metrics) == fedet.EvalResult(
        pytest.approx(case.loss(output, y).item(), rel=1e-5),
        count,
        {
            "accuracy": pytest.approx((output.argmax(1) == y).float().mean().item()),
            "largest": pytest.approx(np.median(output[torch.arange(count), y]), abs=1e-5),
        },
    )


def test_regression_has_no_accuracy():
    example = torch.randn(4, 3), torch.randn(4, 2)
    program = fedet.export(torch.nn.Linear(3, 2), torch.nn.MSELoss(), example)
    assert fedet.Trainer(program).evaluate(example).metrics == {}


def with_value(array, value):
    array = array.astype(np.result_type(array, np.asarray(value)))
    array[-1] = value  # In the last batch, after steps have been taken.
    return array


BAD_DATA = {
    r"x has shape \(rows, 2, 4, 3\)": lambda x, y: (x[..., :3], y),
    r"y has shape \(rows, 1\)": lambda x, y: (x, y[:, None]),
    "one row per example": lambda x, y: (x, y[:32]),
    "holds nan": lambda x, y: (with_value(x, np.nan), y),
    "holds 1e\\+300": lambda x, y: (with_value(x, 1e300), y),
    "holds 4, which is outside the range 0 to 3": lambda x, y: (x, with_value(y, 4)),
    "holds -1": lambda x, y: (x, with_value(y, -1)),
    "holds 0.5": lambda x, y: (x, with_value(y, 0.5)),
    "dtype <U": lambda x, y: (x, y.astype(str)),
    "no examples": lambda x, y: (x[:0], y[:0]),
    "takes the inputs": lambda x, y: ((x, x), y),
    "must be a pair": lambda x, y: x,
    "rectangular": lambda x, y: ([[1], [2, 3]], y[:2]),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_changes_nothing(case, trainer, message):
    before, data = trainer.state_dict(), BAD_DATA[message](*case.data())
    for call in (lambda: trainer.fit(data, shuffle=False), lambda: trainer.evaluate(data)):
        with pytest.raises(fedet.DataError, match=message):
            call()
    case.assert_close(trainer.state_dict(), before, tolerance=0)


def test_a_bad_index_that_only_the_program_sees_changes_nothing(own_loss_case):
    trainer, (x, y) = fedet.Trainer(own_loss_case.program), own_loss_case.data()
    before = trainer.state_dict()
    with pytest.raises(fedet.DataError, match="range"):
        trainer.fit((x, with_value(y, 4)), shuffle=False)
    own_loss_case.assert_close(trainer.state_dict(), before, tolerance=0)
    assert trainer.fit((x, y)).steps == 3


@pytest.mark.parametrize(
    "options",
    [
        {"lr": float("nan")},
        {"lr": -1},
        {"lr": "0.1"},
        {"momentum": float("inf")},
        {"nesterov": True},
        {"epochs": 0},
        {"epochs": 1.5},
        {"batch_size": 33},
        {"seed": -1},
        {"shuffle": "no"},
        {"clip_norm": 0},
        {"optimizer": "lion"},
        {"optimizer": "adamw", "momentum": 0.9},
        {"betas": (0.9, 1)},
    ],
    ids=str,
)
def test_bad_hyperparameters_are_named(case, trainer, options):
    with pytest.raises(fedet.ConfigError, match=list(options)[-1]):
        trainer.fit(case.data(), **options)


def test_divergence_restores_the_state(case, trainer):
    before = trainer.state_dict()
    with pytest.raises(fedet.NonFiniteError):
        trainer.fit(case.data(), epochs=9, lr=1e30, weight_decay=1.0)
    case.assert_close(trainer.state_dict(), before, tolerance=0)


def test_a_non_finite_gradient_under_a_finite_loss_restores_the_state():
    model, x = torch.nn.Linear(2, 1, bias=False), torch.ones(2, 2)
    trainer = fedet.Trainer(fedet.export(model, lambda out, _: out.abs().sqrt().sum(), (x, x)))
    for call in (lambda: trainer.fit((0 * x, x)), lambda: trainer.forward_backward(0 * x, x)):
        with pytest.raises(fedet.NonFiniteError, match="weight"):
            call()
    np.testing.assert_array_equal(trainer.state_dict()["weight"], model.weight.detach())


def test_a_bad_state_lists_every_difference_and_changes_nothing(case, trainer):
    before = trainer.state_dict()
    state = {"0.weight": before["0.weight"] + 1, "0.bias": np.ones(2), "4.bias": np.full(4, np.inf)}
    with pytest.raises(fedet.StateError) as error:
        trainer.load_state_dict(state | {"3.bias": np.ones(6), "other": 1})
    for text in (
        "4.weight is missing",
        "0.bias has shape (2,)",
        "inf",
        "3.bias is frozen",
        "other",
    ):
        assert text in str(error.value)
    case.assert_close(trainer.state_dict(), before, tolerance=0)


def test_a_trainer_outlives_a_change_of_the_thread_pool(case, trainer):
    trainer.fit(case.data(), epochs=1, lr=0.1, shuffle=False)
    fedet.Trainer(case.program, threads=2)
    assert bindings.thread_count() == 2
    trainer.fit(case.data(), epochs=1, lr=0.1, shuffle=False)
    case.assert_close(trainer.state_dict(), case.reference(70, lr=0.1)[0])
    bindings.set_thread_count(1)
