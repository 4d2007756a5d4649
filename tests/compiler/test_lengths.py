"""Programs that take several lengths, ragged data, and losses that are weighted by tokens."""

import datasets
import numpy as np
import pandas
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import fedet
from tests import fleet
from tests.compiler.language import Model, next_token, tokens, trained
from tests.compiler.support import Lambda

ROWS = [tokens(1, n, seed=n, vocabulary=40)[0][0].tolist() for n in (3, 2, 9, 5, 6, 8, 12)]


def padded(rows, length=0):
    """`(x, y)`, as a collator makes them."""
    rows = [*map(torch.tensor, rows), torch.zeros(length, dtype=torch.long)]
    return tuple(pad_sequence(rows, True, value)[:-1] for value in (0, -100))


class Causal(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(40, 6), nn.Linear(6, 40)
        self.layer = nn.Conv1d(6, 6, 3) if kind is nn.Conv1d else kind(6, 6, batch_first=True)

    def forward(self, x):
        x = self.embedding(x)
        is_convolution = isinstance(self.layer, nn.Conv1d)
        return self.head(self.layer(F.pad(x.mT, (2, 0))).mT if is_convolution else self.layer(x)[0])


def export(model, **options):
    return fedet.export(model, next_token, tokens(2, 8, vocabulary=40), **options)


@pytest.fixture(scope="module")
def program():
    return export(Causal(nn.GRU), lengths=[4, 8, 12], weight_by="tokens")


@pytest.mark.parametrize(
    "build",
    [lambda: Model(blocks=1, vocabulary=40), lambda: Causal(nn.LSTM), lambda: Causal(nn.Conv1d)],
    ids=["transformer", "lstm", "convolution"],
)
def test_ragged_examples_train_as_in_pytorch(build):
    trainer = fedet.Trainer(export(build(), lengths=[3, 12]))
    trainer.fit((ROWS, ROWS), lr=0.1, shuffle=False)
    batches = [padded(ROWS[i : i + 2]) for i in range(0, len(ROWS), 2)]
    fleet.assert_close(trainer.state_dict(), trained(build(), next_token, batches, 0.1))


def test_a_batch_is_padded_to_the_smallest_length_that_fits(program):
    trainer = fedet.Trainer(program)
    for rows, length in ((ROWS[:2], 4), (ROWS[4:6], 8), (ROWS[2:3], 12)):
        trainer.forward_backward(rows, rows)
        assert [output.shape for output in trainer.outputs] == [(), (len(rows), length, 40)]


def test_dropout_works_at_each_length_with_one_row():
    model, example = nn.Sequential(nn.Embedding(40, 40), nn.Dropout()), tokens(1, 8, vocabulary=40)
    trainer = fedet.Trainer(fedet.export(model, next_token, example, lengths=[3, 12]))
    for row in (ROWS[0], ROWS[6]):
        assert trainer.forward_backward([row], [row]) != trainer.forward_backward([row], [row])


@pytest.mark.parametrize(
    "data",
    [
        (ROWS, ROWS),
        padded(ROWS),
        [(torch.tensor(row), np.array(row)) for row in ROWS],
        pandas.DataFrame({"ids": ROWS, "labels": ROWS}),
        datasets.Dataset.from_dict({"ids": ROWS, "labels": ROWS}),
    ],
    ids=["lists", "padded", "items", "pandas", "huggingface"],
)
def test_the_loss_by_tokens_is_that_of_all_targets_at_once(program, data):
    x, y = padded(ROWS)
    score = fedet.Trainer(program).evaluate(data)
    assert score.loss == pytest.approx(next_token(Causal(nn.GRU)(x), y).item(), rel=1e-6)
    assert (score.num_examples, score.num_tokens) == (7, sum(map(len, ROWS)) - 7)


def test_accumulated_batches_are_weighted_by_tokens(program):
    trainer = fedet.Trainer(program)
    trainer.fit((ROWS, ROWS), lr=0.5, accumulate=4)
    fleet.assert_close(
        trainer.state_dict(), trained(Causal(nn.GRU), next_token, [padded(ROWS)], 0.5)
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_federations_loss_is_weighted_by_tokens_too(program, workers):
    parts = [(ROWS[:2], ROWS[:2]), (ROWS[2:], ROWS[2:])]
    options = {"client_tests": parts, "test": (ROWS, ROWS), "workers": workers, "progress": False}
    (record,) = fedet.simulate(program, parts, rounds=1, **options).history
    assert record.participants == (0, 1)
    assert record.client_loss == pytest.approx(record.loss, rel=1e-6)


def test_predictions_and_a_metrics_targets_are_padded_to_the_longest(program):
    x, y = padded(ROWS)
    trainer, expected = fedet.Trainer(program), Causal(nn.GRU)(x).detach().numpy()
    np.testing.assert_allclose(trainer.predict(ROWS)[y >= 0], expected[y >= 0], atol=1e-5)
    metrics = {"sum": lambda scores, y: scores[y >= 0].sum()}
    total = trainer.evaluate((ROWS, ROWS), metrics=metrics).metrics["sum"]
    assert total == pytest.approx(expected[y >= 0].sum(), abs=1e-3)


def test_an_example_that_is_too_long_is_refused(program):
    rows = [*ROWS, [1] * 13]
    with pytest.raises(fedet.DataError, match=r"length 13, which is too long.* up to 12"):
        fedet.Trainer(program).fit((rows, rows))


def test_tokens_and_labels_of_unequal_lengths_are_refused(program):
    trainer = fedet.Trainer(program)
    for x, y in ((ROWS[:2], ROWS[1::-1]), (ROWS[:1], [ROWS[0][1:]])):
        with pytest.raises(fedet.DataError, match="length 3 in x but 2 in y"):
            trainer.evaluate((x, y))
    assert trainer.evaluate((padded(ROWS)[0], ROWS)).num_tokens == sum(map(len, ROWS)) - 7


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_with_no_target_counts_for_nothing(program, accumulate):
    trainers, rows = [fedet.Trainer(program) for _ in range(2)], [[5], [], *ROWS[:2]]
    fits = [
        trainer.fit((data, data), lr=0.1, shuffle=False, accumulate=accumulate)
        for trainer, data in zip(trainers, (rows, rows[2:]), strict=True)
    ]
    assert fits[0].loss == pytest.approx(fits[1].loss)
    fleet.assert_close(*(trainer.state_dict() for trainer in trainers))
    with pytest.raises(fedet.DataError, match="ignore_index"):
        trainers[0].fit((rows[:2], rows[:2]))


def test_ragged_targets_are_no_classes_to_split_by():
    with pytest.raises(fedet.DataError, match="targets are sequences"):
        fedet.data.dirichlet((ROWS, ROWS), 2)


class Translator(nn.Module):
    """Its source is read up to a given length, and its target has another."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.style = nn.Embedding(40, 40), nn.Linear(3, 40)

    def forward(self, source, count, style, labels):
        summary = self.embedding(source).cumsum(1)[torch.arange(len(source)), count - 1]
        scores = (summary + self.style(style))[:, None] + self.embedding(labels.clamp(min=0))
        return F.cross_entropy(scores.mT, labels)


@pytest.mark.filterwarnings("ignore:The program reports no accuracy")
def test_which_inputs_are_sequences_can_be_set_and_the_example_may_be_ragged():
    x = {"source": ROWS[:2], "count": [3, 3], "style": torch.eye(3)[:2], "labels": [[7], [8, 9]]}
    options = {"loss": lambda loss, _: loss, "example": (x, None), "lengths": [2, 4]}
    with pytest.raises(fedet.ExportError, match=r"'x.style'.* no sequence"):
        fedet.export(Translator(), **options)
    labels, pad = padded(x["labels"])[1], {"style": None, "labels": -100}
    options["example"] = x | {"labels": labels}, None
    trainer = fedet.Trainer(fedet.export(Translator(), **options, pad=pad))
    expected = Translator()(padded(ROWS[:2])[0], torch.tensor([3, 3]), x["style"], labels)
    assert trainer.evaluate((x, None)).loss == pytest.approx(expected.item(), rel=1e-5)


def test_padding_that_counts_only_in_training_is_refused():
    model = nn.Sequential(nn.Embedding(40, 40), nn.Flatten(0, 1), nn.BatchNorm1d(40))
    example = tokens(1, 8, vocabulary=40)
    with pytest.raises(fedet.ExportError, match="Padding with"):
        fedet.export(model, lambda s, y: F.cross_entropy(s, y.flatten()), example, lengths=[8])


def test_an_output_that_padding_changes_is_never_predicted():
    def export_with(order):
        def forward(m, ids):
            states, last = m.gru(m.embedding(ids))
            return (states, last[0])[::order]

        def loss(outputs, y):
            return F.cross_entropy(outputs[::order][0].mT, y)

        model = Lambda(forward, embedding=nn.Embedding(9, 2), gru=nn.GRU(2, 9, batch_first=True))
        return fedet.export(model, loss, tokens(2, 2, vocabulary=9), lengths=[2])

    with pytest.raises(fedet.ConfigError, match=r"Those that do: \['0'\]"):
        fedet.Trainer(export_with(1)).predict([[1]], output=1)
    with pytest.raises(fedet.ExportError, match="changes the example's output 0"):
        export_with(-1)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 3)

    def forward(self, ids, mask):
        shown = ((ids != 39) * mask)[..., None]
        return (self.embedding(ids) * shown).sum(1) / shown.sum(1)


def test_pad_values_can_be_set_and_padding_that_counts_is_refused():
    model, ids = Pooled(), tokens(2, 8, vocabulary=39)[0]
    example = {"ids": ids, "mask": torch.ones_like(ids)}, torch.tensor([0, 2])
    options = {"loss": nn.CrossEntropyLoss(), "example": example, "lengths": [8]}
    program = fedet.export(model, **options, pad={"ids": 39, "x.mask": 1})
    x = {"ids": ROWS[:2], "mask": [[1] * len(row) for row in ROWS[:2]]}
    expected = [model.embedding(torch.tensor(row)).mean(0).detach() for row in ROWS[:2]]
    np.testing.assert_allclose(fedet.Trainer(program).predict(x), expected, atol=1e-6)
    with pytest.raises(fedet.ExportError, match=r"Padding with .* changes the example's loss"):
        fedet.export(model, **options, pad={"mask": 1})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lengths": 8}, "must be a list"),
        ({"lengths": []}, "takes 1 to 32"),
        ({"lengths": range(1, 100)}, "takes 1 to 32"),
        ({"lengths": [0, 8]}, "Each of lengths"),
        ({"pad": {"x": 0}}, "no effect without lengths"),
        ({"lengths": [8], "pad": {"z": 0}}, r"some of \['x', 'y'\]"),
        ({"weight_by": "words"}, "'rows' or 'tokens'"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(fedet.ConfigError, match=words):
        fedet.export(Causal(nn.GRU), next_token, tokens(2, 8, vocabulary=40), **options)


def test_only_a_mean_cross_entropy_has_tokens():
    example = torch.randn(2, 4), torch.randn(2, 4)
    with pytest.raises(fedet.ExportError, match="one mean cross_entropy"):
        fedet.export(nn.Linear(4, 4), nn.MSELoss(), example, weight_by="tokens")
