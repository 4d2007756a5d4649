"""Counts of steps, accumulation, schedules and transforms, against the plain PyTorch loop."""

import copy
import inspect
import math
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fedet
from fedet import optim
from fedet.runtime import bindings, descent

KINDS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def factor(name, warmup, total):
    def at(step):
        if step < warmup:
            return step / warmup
        done = (step - warmup) / max(1, total - warmup)
        return {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
            name
        ]

    return at


def eager(
    case,
    steps,
    *,
    total=None,
    batch_size=32,
    accumulate=1,
    optimizer="sgd",
    lr_schedule="constant",
    warmup_steps=0,
    frozen=(),
    hook=None,
    **options,
):
    """The state and the mean loss after `steps` steps. `hook` runs between backward and step."""
    model = copy.deepcopy(case.model)
    state = {n: p for n, p in model.named_parameters() if p.requires_grad}
    trained = {n: p for n, p in state.items() if n not in frozen}
    stepper = KINDS[optimizer](trained.values(), **{"weight_decay": 0} | options)
    at = factor(lr_schedule, warmup_steps, total or steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(stepper, at)
    epoch, losses = torch.arange(len(case.x)).split(batch_size * accumulate), []

    def backward(rows):
        model.zero_grad()
        for batch in rows.split(batch_size):
            loss = case.loss(model(case.x[batch]), case.y[batch])
            (loss * len(batch) / len(rows)).backward()
            yield from [loss.item()] * len(batch)

    for number in range(steps):
        rows = epoch[number % len(epoch)]
        losses += backward(rows)
        if hook:
            hook(trained, lambda rows=rows: list(backward(rows)))
        stepper.step()
        scheduler.step()
    return {n: p.detach().numpy() for n, p in state.items()}, np.mean(losses)


OPTIMIZERS = [
    {"lr": 0.1},
    {"lr": 0.1, "momentum": 0.8, "dampening": 0.3},
    {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    {"lr": 0.01, "optimizer": "adam"},
    {"lr": 0.01, "optimizer": "adam", "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3},
    {"lr": 0.01, "optimizer": "adamw", "weight_decay": 0.1},
]
PLANS = [
    {},
    {"warmup_steps": 3},
    {"warmup_steps": 20, "lr_schedule": "linear"},
    {"lr_schedule": "linear", "batch_size": 8, "accumulate": 4},
    {"lr_schedule": "cosine", "warmup_steps": 2, "accumulate": 2},
]


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_every_optimizer_under_every_plan(own_loss_case, optimizer, plan):
    case, trainer = own_loss_case, fedet.Trainer(own_loss_case.program)
    fit = trainer.fit(case.data(), steps=7, shuffle=False, **optimizer, **plan)
    state, loss = eager(case, 7, **optimizer, **plan)
    case.assert_close(trainer.state_dict(), state, 1e-5)
    assert fit == fedet.FitResult(pytest.approx(loss, rel=1e-5), 70, 7)


@pytest.mark.parametrize(
    ("options", "steps", "total"),
    [
        ({"epochs": 2}, 6, 6),
        ({"epochs": 2, "max_steps": 4}, 4, 4),
        ({"epochs": 1, "max_steps": 4}, 3, 3),
        ({"steps": 8, "max_steps": 4}, 4, 4),
        ({"steps": 8, "max_epochs": 2}, 6, 8),
        ({"steps": 6, "max_epochs": 2}, 6, 6),
        ({"epochs": 10**15, "max_epochs": 1}, 3, 3 * 10**15),
        ({"steps": 8, "should_stop": lambda: True}, 1, 8),
    ],
)
def test_the_steps_taken_and_the_span_of_the_schedule(case, trainer, options, steps, total):
    fit = trainer.fit(case.data(), lr=0.2, lr_schedule="linear", shuffle=False, **options)
    assert (fit.steps, fit.stopped_early) == (steps, steps < total)
    assert fit.summed_lr == pytest.approx(sum(0.2 * (1 - i / total) for i in range(steps)))
    expected, _ = eager(case, steps, total=total, lr=0.2, lr_schedule="linear")
    case.assert_close(trainer.state_dict(), expected, 1e-5)


def test_steps_and_epochs_together_are_refused(case, trainer):
    with pytest.raises(fedet.ConfigError, match="epochs=5 has no effect"):
        trainer.fit(case.data(), epochs=5, steps=2)


def test_a_single_step_moves_in_spite_of_a_warm_up(case, trainer):
    assert trainer.fit(case.data(), steps=1, lr=0.5, warmup_steps=4).summed_lr == 0.125


@pytest.mark.parametrize("plan", PLANS[:3], ids=str)
@pytest.mark.parametrize("options", OPTIMIZERS[:3], ids=str)
def test_effective_lr_is_how_far_a_unit_gradient_moves_a_weight(case, trainer, options, plan):
    def ones(gradients, step):
        return {name: np.ones_like(gradient) for name, gradient in gradients.items()}

    start, options = trainer.state_dict()["4.bias"], options | {"weight_decay": 0}
    fit = trainer.fit(case.data(), steps=7, transform=ones, **options, **plan)
    np.testing.assert_allclose(start - trainer.weights["4.bias"], fit.effective_lr, rtol=1e-5)
    assert trainer.fit(case.data(), optimizer="adam").effective_lr is None


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_sgd_ends_in_the_native_sgd_where_torch_is_present(case, trainer, schedule):
    called = []

    def note(frame, event, function):
        if event == "c_call" and function.__name__ == "step":
            called.append(function.__module__)

    sys.setprofile(note)
    try:
        trainer.fit(case.data(), momentum=0.9, lr_schedule=schedule, transform=lambda g, _: g)
    finally:
        sys.setprofile(None)
    native = "executorch.extension.training.pybindings._training_lib"
    assert called == ([] if bindings.is_lean() else [native] * 3)


def test_the_order_is_transform_then_proximal_term_then_clipping_then_decay(case, trainer):
    start = {name: torch.tensor(array) for name, array in trainer.state_dict().items()}

    def hook(parameters, _):
        parameters["4.bias"].grad += 0.5
        for name, parameter in parameters.items():
            parameter.grad = -2 * parameter.grad + 3 * (parameter.detach() - start[name])
        assert nn.utils.clip_grad_norm_(parameters.values(), 0.5) > 0.5

    transform = optim.chain(optim.add({"4.bias": np.full(4, 0.5)}), optim.scale(-2))
    options = {"lr": 0.1, "weight_decay": 0.2}
    trainer.fit(
        case.data(), shuffle=False, transform=transform, proximal_mu=3, clip_norm=0.5, **options
    )
    case.assert_close(trainer.state_dict(), eager(case, 3, hook=hook, **options)[0], 1e-5)


def test_the_keywords_are_shorthand(case):
    first, second, third = (fedet.Trainer(case.program) for _ in range(3))
    shared = {"proximal_mu": 2, "clip_norm": 0.1}
    first.fit(case.data(), **shared, optimizer="adam", lr=0.1, lr_schedule="cosine")
    adam = optim.adam(0.1, schedule=optim.cosine_schedule())
    second.fit(case.data(), **shared, optimizer=adam)
    links = optim.proximal(third.weights, 2), optim.clip_by_global_norm(0.1), adam
    third.fit(case.data(), transform=optim.chain(*links))
    case.assert_close(second.state_dict(), first.state_dict(), 0)
    case.assert_close(third.state_dict(), first.state_dict(), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optim.adam(), "lr": 0.5},
        {"transform": optim.sgd(), "momentum": 0.9},
        {"transform": optim.sgd(), "optimizer": "adam"},
        {"lr_schedule": lambda step, total: 1, "warmup_steps": 2},
    ],
)
def test_a_keyword_that_an_object_would_override_is_refused(case, trainer, options):
    with pytest.raises(fedet.ConfigError, match=f"{list(options)[1]}=.* has no effect"):
        trainer.fit(case.data(), **options)


@pytest.mark.parametrize("options", OPTIMIZERS[2:], ids=str)
def test_frozen_weights_do_not_move_and_count_in_no_norm(case, trainer, options):
    def hook(parameters, _):
        nn.utils.clip_grad_norm_(parameters.values(), 0.05)

    start = trainer.state_dict()
    transform = optim.chain(optim.clip_by_global_norm(0.05), optim.freeze("4.*", exclude="*.bias"))
    trainer.fit(case.data(), shuffle=False, transform=transform, **options)
    assert np.array_equal(trainer.weights["4.weight"], start["4.weight"])
    expected, _ = eager(case, 3, frozen=["4.weight"], hook=hook, **options)
    case.assert_close(trainer.state_dict(), expected, 1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_sharpness_aware_minimisation(case, trainer, accumulate):
    def sam(gradients, step):
        reach = 0.5 / math.sqrt(sum((g**2).sum() for g in gradients.values()))
        return step.gradients_at({n: step.weights[n] + reach * g for n, g in gradients.items()})

    def hook(parameters, backward):
        saved = [p.detach().clone() for p in parameters.values()]
        norm = torch.cat([p.grad.flatten() for p in parameters.values()]).norm()
        for p in parameters.values():
            p.data += 0.5 * p.grad / norm
        backward()
        for p, value in zip(parameters.values(), saved, strict=True):
            p.data = value

    options = {"lr": 0.1, "momentum": 0.9, "accumulate": accumulate}
    trainer.fit(case.data(), steps=5, shuffle=False, transform=sam, **options)
    case.assert_close(trainer.state_dict(), eager(case, 5, hook=hook, **options)[0], 1e-5)


def test_a_transform_may_keep_its_gradients_and_starts_each_fit_afresh(case, trainer):
    class Late(optim.Transform):
        def update(self, gradients, state, step):
            assert bool(state) == bool(step.number)
            earlier, state["last"] = state.get("last", gradients), gradients
            return earlier

    def hook(parameters, _):
        history.append({name: p.grad.clone() for name, p in parameters.items()})
        for name, p in parameters.items():
            p.grad = history[-2:][0][name].clone()

    history, start, late = [], trainer.state_dict(), Late()
    expected, _ = eager(case, 3, hook=hook, lr=0.5)
    for _ in range(2):
        trainer.load_state_dict(start)
        trainer.fit(case.data(), lr=0.5, shuffle=False, transform=late)
        case.assert_close(trainer.state_dict(), expected, 1e-5)


def test_an_optimizer_of_ones_own(case, trainer):
    class Sign(optim.Optimizer):
        def update(self, gradients, state, step):
            return {name: step.lr * np.sign(gradient) for name, gradient in gradients.items()}

    def hook(parameters, _):
        for parameter in parameters.values():
            parameter.grad.sign_()

    trainer.fit(case.data(), shuffle=False, optimizer=Sign(lr=0.1, schedule=lambda i, n: 1 - i / n))
    expected, _ = eager(case, 3, hook=hook, lr=0.1, lr_schedule="linear")
    case.assert_close(trainer.state_dict(), expected, 1e-5)


def changed(**arrays):
    return lambda gradients, step: gradients | {f"4.{k}": v for k, v in arrays.items()}


@pytest.mark.parametrize(
    ("transform", "error", "text"),
    [
        (lambda g, step: None, fedet.StateError, "returned NoneType"),
        (lambda g, step: {}, fedet.StateError, "0.weight is missing"),
        (changed(other=np.ones(4)), fedet.StateError, "4.other does not train"),
        (changed(bias=np.ones(1)), fedet.StateError, r"4.bias .* shape \(1,\).*shape \(4,\)"),
        (changed(bias=np.ones(4) * 1j), fedet.StateError, "complex128"),
        (changed(bias=np.full(4, 1e300)), fedet.NonFiniteError, "4.bias .* after the transform"),
        (
            lambda g, s: g if s.number < 2 else {n: v / 0 for n, v in g.items()},
            fedet.NonFiniteError,
            "step 2",
        ),
        (lambda g, step: step.weights["4.bias"].fill(0), ValueError, "read-only"),
        (lambda g, step: step.gradients_at({"4.bias": 0}), fedet.StateError, "4.bias has shape"),
        (lambda g: g, fedet.ConfigError, r"must take \(gradients, step\)"),
        (optim.scale, fedet.ConfigError, "factor"),
        ([optim.scale(2)], fedet.ConfigError, "optim.chain"),
        (optim.freeze("head.*"), fedet.ConfigError, "'head.\\*' .* matches no parameter"),
        (optim.freeze("*"), fedet.ConfigError, "nothing to train"),
        (optim.add({"bias": np.ones(4)}), fedet.StateError, "has bias, which is not in"),
        (optim.add({"4.bias": np.ones(1)}), fedet.StateError, "4.bias in shape"),
        (optim.proximal({"4.bias": np.full(4, np.nan)}, 1), fedet.NonFiniteError, "optim.proximal"),
    ],
)
def test_a_faulty_transform_is_named_and_changes_nothing(case, trainer, transform, error, text):
    start = trainer.state_dict()
    with pytest.raises(error, match=text):
        trainer.fit(case.data(), transform=transform)
    case.assert_close(trainer.state_dict(), start, 0)


def test_fit_shows_its_keywords(trainer):
    parameters = inspect.signature(trainer.fit).parameters
    assert (next(iter(parameters)), parameters["lr"].default) == ("data", 0.01)
    with pytest.raises(TypeError, match="learning_rate"):
        trainer.fit(None, learning_rate=0.1)


def test_a_large_state_is_freed_at_the_end_of_a_fit_and_no_weight_moves_for_it(case, monkeypatch):
    def fit(freed_bytes):
        monkeypatch.setattr(descent, "_FREED_BYTES", freed_bytes)
        trainer, made[:] = fedet.Trainer(case.program), []
        trainer.fit((case.x, case.y), steps=3, optimizer="adam")
        return trainer.state_dict(), {each() is None for each in made}

    def noted(like, zeros=descent._aligned_zeros):
        made.append(weakref.ref((array := zeros(like)).base))
        return array

    made = []
    monkeypatch.setattr(descent, "_KEPT_BYTES", 0)
    monkeypatch.setattr(descent, "_aligned_zeros", noted)
    (kept, _), (state, is_freed) = fit(math.inf), fit(0)
    assert is_freed == {True}
    np.testing.assert_equal(state, kept)
