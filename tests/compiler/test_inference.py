"""`export_inference`, on ExecuTorch's own runtime beside eager PyTorch."""

import copy

import pandas
import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import fedet
from fedet.compiler.task import output_tensors
from tests.compiler.support import Lambda

ROWS = 4


def floats(*shape):
    return lambda rows: (torch.randn(rows, *shape),)


def tokens(rows):
    return (torch.randint(0, 500, (rows, 6)),)


def mlp(*middle):
    return nn.Sequential(
        nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128), *middle, nn.ReLU(), nn.Linear(128, 5)
    )


def cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 32, (3, 5), (2, 1), (1, 2), bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d((3, 2), (2, 1), (1, 0)),
        nn.Conv2d(32, 64, 3, padding=2, dilation=2, groups=32),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(64, 96, 3, padding="same", groups=2),
        nn.ConvTranspose2d(96, 96, (3, 2), 2, (1, 0), (1, 0), groups=3),
        nn.Flatten(2),
        nn.ConvTranspose1d(96, 96, 3, 2, 1, 1, dilation=2),
        nn.Conv1d(96, 8, 3, stride=2, padding=1),
    )
    model(torch.randn(8, 3, 12, 8) + 3)
    return model


def recurrent(kind, **options):
    layer = kind(64, 128, batch_first=True, **options)
    return lambda: Lambda(lambda m, x: m.layer(x), layer=layer)


def tied():
    words, head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
    head.weight = words.weight
    return nn.Sequential(words, nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), head)


def several():
    def forward(m, x, ids, keep):
        hidden = m.net(x) + m.words(ids).mean(1) * keep[:, None]
        return {"scores": hidden, "best": hidden.argmax(1), "total": hidden.sum(), "x": x}

    return Lambda(forward, net=mlp(), words=nn.Embedding(500, 5))


MODELS = {
    "mlp": (lambda: mlp(nn.BatchNorm1d(128), nn.Dropout()), floats(128)),
    "cnn": (cnn, floats(3, 12, 8)),
    "lstm": (recurrent(nn.LSTM, num_layers=2, bidirectional=True, proj_size=48), floats(5, 64)),
    "gru": (recurrent(nn.GRU), floats(20, 64)),
    "rnn": (recurrent(nn.RNN, bias=False, nonlinearity="relu"), floats(3, 64)),
    "transformer with tied weights": (tied, tokens),
    "one layer twice": (lambda: nn.Sequential(*[nn.Linear(128, 128)] * 2), floats(128)),
    "several inputs and outputs": (
        several,
        lambda rows: (torch.randn(rows, 128), *tokens(rows), torch.rand(rows) > 0.5),
    ),
    "weight norm": (lambda: mlp(parametrizations.weight_norm(nn.Linear(128, 128))), floats(128)),
    "a branch on the batch size": (
        lambda: Lambda(lambda m, x: m.net(x) * (2 if x.shape[0] > 2 else 3), net=mlp()),
        floats(128),
    ),
    "a bare squeeze": (lambda: Lambda(lambda m, x: m.net(x).squeeze(), net=mlp()), floats(128)),
}


def load(app):
    program = Runtime.get().load_program(app.to_bytes())
    assert program.method_names == {"forward"}
    return program.load_method("forward").execute


def assert_runs_as_pytorch(app, model, make):
    forward = load(app)
    for rows in (ROWS, 1, 3, 2, ROWS):
        x = make(rows)
        with torch.no_grad():
            expected = output_tensors(model.eval()(*x))
        assert app.outputs == tuple(expected)
        for actual, wanted in zip(forward(x), expected.values(), strict=True):
            torch.testing.assert_close(actual.squeeze(), wanted.squeeze(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_every_batch_size_gives_pytorchs_outputs_from_a_file_the_size_of_the_weights(kind):
    torch.manual_seed(0)
    build, make = MODELS[kind]
    model = build()
    before = copy.deepcopy(model.state_dict())
    app = fedet.export_inference(model, make(ROWS))
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert len(app.to_bytes()) <= 1.15 * sum(p.nbytes for p in model.parameters())
    assert_runs_as_pytorch(app, model, make)


def test_trained_weights_reach_the_saved_file(tmp_path):
    model, x, y = mlp(nn.BatchNorm1d(128)), torch.randn(ROWS, 128), torch.arange(ROWS)
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, (x, y), optimize=False))
    trainer.fit((x, y), epochs=3, lr=0.1)
    fedet.apply_state(model, trainer.state_dict())
    fedet.export_inference(model, x).save(tmp_path / "app.pte")
    forward = Runtime.get().load_program(tmp_path / "app.pte").load_method("forward")
    torch.testing.assert_close(forward.execute([x])[0].numpy(), trainer.predict(x))
    with pytest.raises(fedet.ProgramError, match="inference-only"):
        fedet.load(tmp_path / "app.pte")


@pytest.mark.parametrize("optimize", [True, False])
def test_a_wrapped_half_precision_model_computes_in_float32(optimize):
    model = nn.DataParallel(mlp().bfloat16())
    app = fedet.export_inference(model, torch.randn(ROWS, 128).bfloat16(), optimize=optimize)
    assert_runs_as_pytorch(app, model.float(), floats(128))


def test_inputs_come_in_the_order_of_the_example():
    model = Lambda(lambda m, a, b: m.net(a - b), net=nn.Linear(2, 2))
    a, b = torch.randn(2, 1, 2)
    app = fedet.export_inference(model, {"b": pandas.DataFrame(b.numpy()), "a": a})
    assert app.inputs == ("x.b", "x.a")
    torch.testing.assert_close(load(app)([b, a])[0], model(a, b))


@pytest.mark.parametrize("ids", [[[500]], [[-1]], [[0]] * (ROWS + 1)])
def test_the_runtime_refuses_an_index_out_of_range_and_too_many_rows(ids):
    app = fedet.export_inference(nn.Embedding(500, 4), torch.zeros(ROWS, 1).long())
    with pytest.raises(RuntimeError):
        load(app)([torch.tensor(ids)])


def test_a_model_that_takes_no_single_row_says_so():
    model = nn.BatchNorm1d(3, track_running_stats=False)
    with pytest.warns(fedet.FedetWarning, match="fewer than 2 rows"):
        app = fedet.export_inference(model, torch.randn(ROWS, 3))
    with pytest.raises(RuntimeError):
        load(app)([torch.randn(1, 3)])


REFUSED = {
    "random numbers in eval mode": lambda m, x: F.dropout(x),
    "keeps no state": lambda m, x: x + m.calls.add_(1),
    "returns no tensor": lambda m, x: None,
    "depends on the data": lambda m, x: x[x > 0],
    "in PyTorch itself": lambda m, x: x @ x,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_the_true_reason(reason):
    model = Lambda(REFUSED[reason], calls=torch.zeros(()))
    with pytest.raises(fedet.ExportError, match=reason):
        fedet.export_inference(model, torch.randn(ROWS, 3))
    assert model.calls == 0
