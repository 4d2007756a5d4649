"""Less memory and the same numbers: recomputed activations, and large heads in chunks.

Export compares each program with eager PyTorch, so a program that it returns has passed that.
"""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fedet
from tests import fleet
from tests.compiler.language import Model, next_token, tokens, trained

CLASSES, LENGTH = 12_000, 32
SCORES = 4 * 2 * LENGTH * CLASSES


class Deep(nn.Module):
    def __init__(self, checkpointed=False, noisy=False):
        super().__init__()
        torch.manual_seed(0)
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *([nn.BatchNorm1d(128), nn.Dropout(0.2)] if noisy else []),
                nn.Linear(8, 256),
                nn.GELU(),
                nn.Linear(256, 8),
            )
            for _ in range(8)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x


def arena(program, method="forward"):
    return program.signatures[method].arena_bytes


def test_recomputing_changes_no_number_with_dropout_and_batch_norm():
    x, results = torch.randn(5, 128, 8), []
    example = x[:2], x[:2]
    programs = [
        fedet.export(Deep(noisy=True), nn.MSELoss(), example, recompute=r) for r in (False, True)
    ]
    for trainer in map(fedet.Trainer, programs):
        trainer.fit((x, -x), lr=0.1)
        results.append(trainer.state_dict())
    fleet.assert_close(*results, tolerance=1e-6)
    assert arena(programs[1]) < 0.5 * arena(programs[0])


def test_pytorchs_own_checkpointing_saves_memory():
    x = torch.randn(1, 128, 8)
    plain, saving = (fedet.export(Deep(each), nn.MSELoss(), (x, x)) for each in (False, True))
    assert arena(saving) < 0.5 * arena(plain)


class Head(nn.Module):
    def __init__(self, after=lambda scores: scores, trainable=False, by_hand=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.after, self.by_hand = nn.Embedding(50, 4), after, by_hand
        self.head = nn.Linear(4, CLASSES).requires_grad_(trainable)

    def forward(self, x):
        hidden = self.embedding(x)
        return self.after(hidden @ self.head.weight.T if self.by_hand else self.head(hidden))


def flat(scores, y, **options):
    return F.cross_entropy(scores.float().view(-1, CLASSES), y.view(-1), **options)


WEIGHT = torch.rand(CLASSES, generator=torch.Generator().manual_seed(0)) + 0.1
HEADS = {
    "shifted": ({}, next_token),
    "trainable": ({"trainable": True}, flat),
    "soft cap": ({"after": lambda s: torch.tanh(s / 3) * 3, "by_hand": True}, flat),
    "classes second": ({}, lambda s, y: F.cross_entropy(s.mT, y, reduction="none").mean()),
    "log softmax": ({}, lambda s, y: F.nll_loss((s / 2).log_softmax(-1).mT, y)),
    "smoothed": ({}, lambda s, y: flat(s, y, weight=WEIGHT, label_smoothing=0.1)),
}


def labelled():
    x, y = tokens(2, LENGTH, vocabulary=50)[0], tokens(2, LENGTH, vocabulary=CLASSES)[0]
    y[0, 20:] = -100
    return x, y


@pytest.mark.parametrize("name", HEADS)
def test_no_step_holds_a_large_heads_scores(name):
    options, loss = HEADS[name]
    model, (x, y) = Head(**options), labelled()
    program = fedet.export(model, loss, (x, y), recompute=True)
    extra = 4 * 5 * CLASSES * 4 * options.get("trainable", 0)  # The head, and its gradient.
    assert arena(program) < 0.9 * SCORES + extra
    assert arena(program, "fedet_evaluate") < 0.7 * SCORES

    trainer, shift = fedet.Trainer(program), name == "shifted"
    y[1, shift:20] = model(x)[1, : 20 - shift].argmax(-1)
    hits = model(x).argmax(-1)[:, : LENGTH - shift] == y[:, shift:]
    score = trainer.evaluate((x, y), metrics={"peak": lambda scores, _: scores.max()})
    assert score.loss == pytest.approx(loss(model(x), y).item(), rel=1e-5)
    assert score.metrics["accuracy"] == pytest.approx(hits.sum() / (y[:, shift:] >= 0).sum())
    assert score.metrics["peak"] == pytest.approx(model(x).max().item(), rel=1e-5)


@pytest.mark.parametrize(
    "after",
    [
        lambda s: s.roll(1, -1),
        lambda s: s + torch.arange(CLASSES) / CLASSES,
        lambda s: s.mul_(2),
        lambda s: s.log_softmax(1),
    ],
    ids=["classes moved", "a prior", "in place", "normalised by position"],
)
def test_scores_that_are_not_a_heads_rows_are_left_whole(after):
    model, (x, y) = Head(after), (part[:1, :4] for part in labelled())
    trainer = fedet.Trainer(fedet.export(model, flat, (x, y), recompute=True))
    assert trainer.forward_backward(x, y) == pytest.approx(flat(model(x), y).item(), rel=1e-5)


@pytest.mark.parametrize(("recompute", "weight"), [(True, None), (False, None), (False, WEIGHT)])
def test_a_row_may_have_no_label_but_none_past_the_classes(recompute, weight):
    x, y = (part[:, -4:] for part in labelled())  # Export checks the first row alone too.
    loss = functools.partial(flat, weight=weight)
    trainer = fedet.Trainer(fedet.export(Head(), loss, (x, y), recompute=recompute))
    for label in (CLASSES, -1):
        with pytest.raises(fedet.DataError, match="range"):
            trainer.fit((x, np.full((2, 4), label)))
    with pytest.raises(fedet.NonFiniteError, match="all ignored"):
        trainer.fit((x[:1], y[:1]))


def test_a_language_model_trains_as_in_pytorch():
    batches = [tokens(2, 8), tokens(1, 8, seed=1)]
    trainer = fedet.Trainer(fedet.export(Model(), next_token, batches[0], recompute=True))
    trainer.fit(tuple(map(torch.cat, zip(*batches, strict=True))), lr=0.1, shuffle=False)
    fleet.assert_close(trainer.state_dict(), trained(Model(), next_token, batches, 0.1))
