"""Accuracy exists for classifiers alone, and equals PyTorch's."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.runtime.metrics import tolerant
from tests.compiler.support import Lambda

ROWS, BATCH = 150, 4  # Several blocks of batches, then a short batch.
torch.manual_seed(0)
TOKENS = torch.randint(0, 3, (ROWS, BATCH))
MASKED = TOKENS.masked_fill(torch.arange(BATCH) > torch.randint(0, BATCH, (ROWS, 1)), -100)


def scores(shape, loss, y, arrange=lambda output: output, **options):
    torch.manual_seed(0)
    model, x = Lambda(lambda m, x: arrange(m.head(x)), head=nn.Linear(5, 3)), torch.randn(*shape, 5)
    program = fedet.export(model, loss, (x[:BATCH], y[:BATCH]), **options)
    return fedet.Trainer(program).evaluate((x, y)).metrics, model.head(x)


def time_major(out):
    return out.transpose(0, 1).flatten(0, 1)


@pytest.mark.parametrize(
    ("arrange", "loss"),
    [
        (lambda out: out.transpose(1, 2), F.cross_entropy),
        (time_major, lambda out, y: F.cross_entropy(out, y.t().flatten())),
        (lambda out: (-out, out), lambda out, y: F.cross_entropy(out[1].mT, y)),
        (lambda out: -out, lambda out, y: F.nll_loss((-out).log_softmax(2).mT, y)),
        (
            lambda out: {"aux": out.cos(), "out": out * 2},
            lambda o, y: sum(F.cross_entropy(h.mT, y) for h in o.values()),
        ),
    ],
    ids=["plain", "time-major", "second output", "distances", "auxiliary head"],
)
def test_per_token_accuracy_leaves_out_ignored_targets(arrange, loss):
    metrics, output = scores((ROWS, BATCH), loss, MASKED, arrange)
    hits = (output.argmax(2) == MASKED)[MASKED != -100]
    assert metrics == {"accuracy": pytest.approx(hits.float().mean().item())}


def test_binary_and_soft_targets():
    y = torch.rand(ROWS, 3)
    metrics, output = scores((ROWS,), F.binary_cross_entropy_with_logits, y.round())
    assert metrics["accuracy"] == pytest.approx(((output > 0) == y.round()).float().mean().item())
    metrics, output = scores((ROWS,), F.cross_entropy, y.softmax(1))
    hits = output.argmax(1) == y.argmax(1)
    assert metrics["accuracy"] == pytest.approx(hits.float().mean().item())


def test_shifted_targets():
    metrics, output = scores(
        (ROWS, BATCH), lambda out, y: F.cross_entropy(out[:, :-1].mT, y[:, 1:]), TOKENS
    )
    hits = output[:, :-1].argmax(2) == TOKENS[:, 1:]
    assert metrics["accuracy"] == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize(
    "pick",
    [
        lambda out, y: out.gather(1, y[:, None]),
        lambda out, y: out[torch.arange(y.shape[0]), y],
        lambda out, y: out * F.one_hot(y, 3),
        lambda out, y: -F.cross_entropy(out - 3 * F.one_hot(y, 3), y),
    ],
)
def test_a_loss_of_ones_own_that_picks_by_label(pick):
    y = TOKENS[:, 0]
    metrics, output = scores((ROWS,), lambda out, y: -pick(out.log_softmax(1), y).mean(), y)
    assert metrics["accuracy"] == pytest.approx((output.argmax(1) == y).float().mean().item())


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda out, y: (out[:, 0] - y).square().mean(), TOKENS[:, 0]),
        (F.binary_cross_entropy_with_logits, torch.rand(ROWS, 3)),
        (lambda out, _: F.cross_entropy(out, out.detach().argmin(1)), TOKENS[:, 0]),
    ],
    ids=["counts", "pixels", "own targets"],
)
def test_what_is_no_classification_has_no_accuracy(loss, y):
    x, y = torch.randn(BATCH, 5), y[:BATCH]
    with warnings.catch_warnings(action="error"):
        program = fedet.export(nn.Linear(5, 3), loss, (x, y), optimize=False)
    assert fedet.Trainer(program).evaluate((x, y)).metrics == {}


def test_a_batch_with_no_target_counts_for_nothing():
    model, x, y = nn.Linear(5, 3), torch.randn(5, 5), torch.tensor([0, 1, 2, 0, -100])
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, (x[:4], y[:4])))
    assert trainer.evaluate((x, y)).loss == pytest.approx(F.cross_entropy(model(x), y).item())
    with pytest.raises(fedet.DataError, match="nothing to score"):
        trainer.evaluate((x[4:], y[4:]))


LABELS, PRIOR = TOKENS[:, 0], torch.tensor([0.9, 0.09, 0.01]).log()
FROM_PRIOR = torch.tensor([1.0, 0.1, 0.0])


def accuracy_of(output):
    return {"accuracy": pytest.approx((output.argmax(1) == LABELS).float().mean().item())}


@pytest.mark.parametrize(
    "adjust",
    [
        lambda out: PRIOR + out / 2,
        lambda out: out.sub_(PRIOR),
        lambda out: out * FROM_PRIOR,
        lambda out: out.masked_fill(FROM_PRIOR == 0, -9),
        lambda out: (out.softmax(1) * PRIOR.exp() + 1e-8).log(),
        lambda out: (1 - out) * -FROM_PRIOR.exp(),
    ],
    ids=["prior", "in place", "restricted", "masked", "reweighted", "negated twice"],
)
def test_what_the_loss_does_to_the_scores_is_no_part_of_the_prediction(adjust):
    metrics, output = scores((ROWS,), lambda out, y: F.cross_entropy(adjust(out), y), LABELS)
    assert metrics == accuracy_of(output)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.binary_cross_entropy_with_logits(out - 2, y),
        lambda out, y: F.binary_cross_entropy((out + PRIOR).sigmoid().clamp(0.01, 0.99), y),
        lambda out, y: F.binary_cross_entropy((out.tanh() + 1) / 2, y),
    ],
)
def test_a_binary_prediction_keeps_its_own_threshold(loss):
    y = (TOKENS[:, :3] == 0).float()
    metrics, output = scores((ROWS,), loss, y)
    assert metrics["accuracy"] == pytest.approx(((output > 0) == y).float().mean().item())


def test_a_loss_that_goes_step_by_step_counts_every_step():
    def loss(out, y):
        return sum(F.cross_entropy(step, y[:, t]) for t, step in enumerate(out.unbind(1)))

    metrics, output = scores((ROWS, BATCH), loss, TOKENS)
    assert metrics["accuracy"] == pytest.approx((output.argmax(2) == TOKENS).float().mean().item())


def test_a_model_that_computes_its_own_loss():
    def forward(m, x, labels):
        logits = m.head(x)
        return {"loss": F.cross_entropy(logits + PRIOR, labels), "chances": logits.softmax(1)}

    model, x = Lambda(forward, head=nn.Linear(5, 3)), torch.randn(ROWS, 5)
    program = fedet.export(model, lambda out, _: out["loss"], ((x[:4], LABELS[:4]), None))
    metrics = fedet.Trainer(program).evaluate(((x, LABELS), None)).metrics
    assert metrics == accuracy_of(model.head(x))


def exits(out):
    return [out.cos(), out * 2]


def focal(out, y):
    return -out.log_softmax(1).gather(1, y[:, None]).mean()


DOUBTFUL = {
    "exits": (exits, lambda o, y: F.cross_entropy(o[1], y) + 0.3 * F.cross_entropy(o[0], y)),
    "ensemble": (exits, lambda o, y: F.cross_entropy(o[0] + o[1], y)),
    "one loss of ones own": (exits, lambda o, y: F.cross_entropy(o[0], y) + focal(o[1], y)),
    "two of ones own": (exits, lambda o, y: focal(o[0], y) + focal(o[1], y)),
    "head in the loss": (exits, lambda o, y: F.cross_entropy(o[0] @ torch.eye(3).flip(0), y)),
    "distances": (lambda out: (-out, out[:, :2], out), lambda o, y: focal(-o[0], y)),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_accuracy_is_absent_until_the_output_is_named(case):
    arrange, loss = DOUBTFUL[case]
    with pytest.warns(fedet.FedetWarning, match="no accuracy.*accuracy_of") as caught:
        assert scores((ROWS,), loss, LABELS, arrange, optimize=False)[0] == {}
    assert len(caught) == 1
    last = len(arrange(torch.ones(1, 3))) - 1
    metrics, output = scores((ROWS,), loss, LABELS, arrange, accuracy_of=last, optimize=False)
    assert metrics == accuracy_of(output)


@pytest.mark.parametrize(
    ("arrange", "loss", "reason"),
    [
        (torch.neg, lambda out, y: focal(-out, y), "does not reward a high score"),
        (
            lambda out: torch.stack(exits(out)),
            lambda out, y: sum(F.cross_entropy(head, y) for head in out),
            "several predictions",
        ),
    ],
)
def test_one_output_that_is_not_the_prediction(arrange, loss, reason):
    with pytest.warns(fedet.FedetWarning, match=reason):
        assert scores((ROWS,), loss, LABELS, arrange, optimize=False)[0] == {}


def test_one_of_several_tasks_can_be_named():
    def loss(out, y):
        return F.cross_entropy(out["a"], y[0]) + F.cross_entropy(out["b"], y[1])

    model = Lambda(lambda m, x: {"a": m.a(x), "b": m.b(x)}, a=nn.Linear(5, 3), b=nn.Linear(5, 3))
    x, y = torch.randn(ROWS, 5), (TOKENS[:, 1], LABELS)
    example = x[:4], (y[0][:4], y[1][:4])
    with pytest.warns(fedet.FedetWarning, match="several sets of labels"):
        assert not fedet.export(model, loss, example).manifest.accuracy
    trainer = fedet.Trainer(fedet.export(model, loss, example, accuracy_of="b"))
    assert trainer.evaluate((x, y)).metrics == accuracy_of(model.b(x))
    with pytest.raises(fedet.ExportError, match=r"accuracy_of is 'c', .* \['a', 'b'\]"):
        fedet.export(model, loss, example, accuracy_of="c")


@pytest.fixture(scope="module")
def two_outputs():
    model = Lambda(lambda m, x: {"scores": m.head(x), "size": x.sum(1)}, head=nn.Linear(5, 3))
    x = torch.randn(ROWS, 5)
    program = fedet.export(model, lambda o, y: F.cross_entropy(o["scores"], y), (x[:4], LABELS[:4]))
    return fedet.Trainer(program), (x, LABELS), model(x)


def test_a_metric_gets_the_outputs_that_it_asks_for(two_outputs):
    trainer, data, output = two_outputs
    metrics = {
        "careless": lambda out, y: (out.fill(0), y.fill(0), 0)[-1],
        "first": lambda out, y: out.max() + y.max(),
        "size": fedet.metric_on("size", lambda out, _: out.max()),
        "both": fedet.metric_on(["size", "scores"], lambda out, _: out[0].max() - out[1].max()),
    }
    top, size = output["scores"].max().item(), output["size"].max().item()
    expected = {"careless": 0, "first": top + 2, "size": size, "both": size - top}
    for given in (metrics, tolerant(metrics, {})):
        found = trainer.evaluate(data, metrics=given).metrics
        assert {name: found[name] for name in metrics} == pytest.approx(expected)
    with pytest.raises(fedet.ConfigError, match=r"No output 'sise'.*'size'"):
        trainer.evaluate(data, metrics={"size": fedet.metric_on("sise", max)})
    with pytest.raises(fedet.ConfigError, match="and then a function"):
        fedet.metric_on(max, "size")


@pytest.mark.parametrize("name", ["accuracy", "loss", "num-examples", "Num_Examples", "eval loss"])
def test_a_metric_never_takes_the_name_of_a_figure_of_fedets(two_outputs, name):
    trainer, data, output = two_outputs
    with pytest.warns(fedet.FedetWarning, match=f"reported as 'user_{name}'"):
        found = trainer.evaluate(data, metrics={name: lambda *_: 7}).metrics
    assert found == accuracy_of(output["scores"]) | {f"user_{name}": 7}


def test_a_program_with_no_accuracy_leaves_the_name_to_the_user():
    data = torch.randn(4, 5), torch.randn(4, 3)
    trainer = fedet.Trainer(fedet.export(nn.Linear(5, 3), F.mse_loss, data))
    assert trainer.evaluate(data, metrics={"accuracy": lambda *_: 7}).metrics == {"accuracy": 7}


def test_an_undefined_metric_costs_only_itself(two_outputs):
    trainer, data, _ = two_outputs
    metrics = {"raises": lambda *_: 1 / 0, "infinite": lambda *_: np.inf, "sound": lambda *_: 2}
    problems = {}
    score, plain = (
        trainer.evaluate(data, metrics=tolerant(metrics, problems)),
        trainer.evaluate(data),
    )
    assert math.isnan(score.metrics.pop("raises")) and math.isnan(score.metrics.pop("infinite"))
    assert (score.loss, score.metrics) == (plain.loss, plain.metrics | {"sound": 2})
    assert list(problems) == ["raises", "infinite"] and "ZeroDivision" in problems["raises"]
