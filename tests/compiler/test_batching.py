"""Which inputs have rows, how few a model takes, and whether their order matters."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.compiler import check_parity
from tests.compiler.support import Lambda

torch.manual_seed(0)
X, Y = torch.randn(6, 3), torch.randint(0, 4, (6,))


def test_a_time_major_input_is_refused():
    model = Lambda(lambda m, x: m.gru(x)[0][-1], gru=nn.GRU(3, 4))
    with pytest.raises(fedet.ExportError, match=r"x has 7 rows, but y has shape \(6,\)"):
        fedet.export(model, F.cross_entropy, (torch.randn(7, 6, 3), Y))


def test_time_steps_as_rows_are_never_shuffled():
    model, data = Lambda(lambda m, x: m.gru(x)[0], gru=nn.GRU(3, 3)), (torch.randn(2, 4, 3),) * 2
    with pytest.raises(fedet.ConfigError, match="time steps"):
        fedet.Trainer(fedet.export(model, F.mse_loss, data)).fit(data)


@pytest.mark.parametrize(
    ("mix", "edges"),
    [
        (lambda h, a: a @ h, torch.rand(6, 6)),
        (lambda h, e: torch.zeros_like(h).index_add(0, e[1], h[e[0]]), torch.randint(6, (2, 14))),
    ],
    ids=["dense", "listed"],
)
def test_the_nodes_of_a_graph_are_never_shuffled(mix, edges):
    model = Lambda(lambda m, x, edges: mix(m.layer(x), edges), layer=nn.Linear(3, 4))
    data, expected = ((X, edges), Y), F.cross_entropy(model(X, edges), Y).item()
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, data))
    with pytest.raises(fedet.ConfigError, match="order of the rows"):
        trainer.fit(data)
    assert trainer.evaluate(data).loss == pytest.approx(expected)
    assert trainer.fit(data, shuffle=False).loss == pytest.approx(expected)


def test_a_shared_mask_that_is_as_long_as_the_batch():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1)
    model = Lambda(lambda m, x, mask: m.encoder(x, mask).mean(1), encoder=encoder)
    x = torch.randn(6, 6, 4), nn.Transformer.generate_square_subsequent_mask(6)
    program = check_parity(model, F.cross_entropy, (x, Y))
    assert (program.manifest.min_rows, program.manifest.ordered) == (1, False)
    with pytest.raises(fedet.DataError, match="holds nan"):
        fedet.Trainer(program).predict((x[0], x[1] * 0))


def test_a_model_that_has_no_answer_for_one_row_never_gets_one():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(fedet.DataError, match="2 to 6 rows"):
        fedet.Trainer(fedet.export(model, F.cross_entropy, (X, Y))).predict(X[:1])


def test_a_bare_squeeze_before_cross_entropy():
    model = Lambda(lambda m, x: m.layer(x[:, None]).squeeze(), layer=nn.Linear(3, 4))
    trainer = fedet.Trainer(check_parity(model, F.cross_entropy, (X[:5], Y[:5])))
    assert trainer.evaluate((X, Y)).loss == pytest.approx(F.cross_entropy(model(X), Y).item())
    np.testing.assert_allclose(trainer.predict(X), model(X).detach(), atol=1e-6)


def test_a_loss_that_needs_several_rows_skips_a_shorter_batch():
    def hardest(output, y):
        return F.cross_entropy(output, y, reduction="none").topk(3).values.mean()

    trainer = fedet.Trainer(fedet.export(nn.Linear(3, 4), hardest, (X[:4], Y[:4])))
    with pytest.warns(fedet.FedetWarning, match="3 to 4 rows"):
        assert trainer.fit((X, Y)).num_examples == 4
    assert trainer.evaluate((X, Y)).num_examples == 6
