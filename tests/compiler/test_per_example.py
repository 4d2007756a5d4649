"""`export(per_example=True)`, against a plain loop over examples in PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.program.manifest import CLIP
from fedet.program.methods import read_methods
from tests.compiler import language

BATCH, ROWS = 3, 11
"""One call takes 7 rows, so a step over all of them needs two."""


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def floats(*shape):
    scales = torch.rand(ROWS, *(1,) * len(shape)) * 2
    return torch.randn(ROWS, *shape) * scales, torch.randint(3, (ROWS,))


def words(vocabulary, length=5):
    x = torch.randint(vocabulary, (ROWS, length))
    x[:, 2], x[::2, -1] = x[:, 0], 0
    return x, torch.randint(3, (ROWS,))


def in_a_loop(model, loss, examples):
    """A norm that clips about half of the examples, and the mean of their clipped gradients."""
    own = [p for p in model.parameters() if p.requires_grad]
    each = []
    for x, y in examples:
        parts = torch.autograd.grad(loss(model(x[None]), y[None]), own, allow_unused=True)
        each.append(torch.cat([part.ravel() for part in parts if part is not None]))
    norms = torch.stack(each).norm(dim=1, keepdim=True)
    limit = norms.median().item()
    return limit, (torch.stack(each) * limit / norms.clamp(min=limit)).mean(0).numpy()


def private_step(program, data, limit):
    seen = []

    def watch(gradients, step):
        seen.extend(gradient.ravel() for gradient in gradients.values())
        return gradients

    private = fedet.RecordDP(clipping_norm=limit, noise_multiplier=0)
    fedet.Trainer(program).fit(data, record_dp=private, accumulate=100, transform=watch)
    return np.concatenate(seen)


def check(model, data, loss=F.cross_entropy, *, compiled=True, **options):
    example = tuple(part[:BATCH] for part in data)
    program = fedet.export(model, loss, example, per_example=True, **options)
    assert bool(program.manifest.clip_rows) == compiled
    limit, expected = in_a_loop(model, loss, zip(*data, strict=True))
    actual = private_step(fedet.load(program.to_bytes()), data, limit)
    np.testing.assert_allclose(actual, expected, atol=3e-5 * np.abs(expected).max())
    return program


def convolutions():
    model = nn.Sequential(
        *(nn.Conv2d(2, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.InstanceNorm2d(16, affine=True)),
        *(nn.Conv2d(16, 4, 2, dilation=2, padding=1), nn.ConvTranspose2d(4, 6, 2, 2, groups=2)),
        *(nn.AvgPool2d(2), nn.Conv2d(6, 40, 3, stride=2, padding=1), nn.Flatten()),
        nn.Linear(160, 3),
    )
    return model, floats(2, 8, 8)


def frames():
    """One convolution runs on several frames of an example, and twice."""

    def run(m, x):
        y = m.conv(m.conv(x.flatten(0, 1)).tanh()).unflatten(0, (-1, 2))
        return m.norm(y.mean(1)).amax(2)

    return Net(run, conv=nn.Conv1d(3, 3, 3), norm=nn.BatchNorm1d(3).eval()), floats(2, 3, 7)


def attention():
    def run(m, x):
        hidden = m.block(m.embed(x) + m.places[:5], src_key_padding_mask=x == 0)
        asked = m.cross(m.query.expand(x.shape[0], 1, 16), hidden, hidden)[0]
        return m.head(m.norm(asked[:, 0] + hidden[torch.arange(x.shape[0]), x[:, 1] % 5]))

    model = Net(
        run,
        embed=nn.Embedding(300, 16, padding_idx=0),
        places=nn.Parameter(torch.randn(8, 16)),
        query=nn.Parameter(torch.randn(16)),
        block=nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True),
        cross=nn.MultiheadAttention(16, 2, batch_first=True),
        norm=nn.RMSNorm(16),
        head=nn.Linear(16, 3),
        unused=nn.Linear(2, 2),
    )
    return model, words(300)


def recurrent():
    model = Net(
        lambda m, x: m.rnn(m.gru(m.lstm(m.embed(x))[0])[0])[0][:, -1],
        embed=nn.Embedding(6, 4),
        lstm=nn.LSTM(4, 12, batch_first=True, proj_size=5),
        gru=nn.GRU(5, 8, batch_first=True, bidirectional=True),
        rnn=nn.RNN(16, 3, batch_first=True),
    )
    return model, words(6, 3)


def used_twice():
    """Also transposed, through a weight norm, and in a term that no example affects."""

    def run(m, x):
        hidden = F.linear(m.layer(m.layer(x).tanh()).tanh(), m.layer.weight.T)
        return m.head(hidden) * m.other.square().mean()

    head = nn.utils.parametrizations.weight_norm(nn.Linear(24, 3))
    other = nn.Parameter(torch.ones(2))
    return Net(run, layer=nn.Linear(24, 24), head=head, other=other), floats(24)


def positions():
    """Operators that move or pick elements by the example's own values."""

    def run(m, x):
        y = m.layer(x)
        best = y.gather(1, y.detach().argmax(1, keepdim=True)) + y[:, [0, 2, 2]].max(1, True)[0]
        y = y.flip(1).cumsum(1).repeat(1, 1, 2)[:, ::2, 1:4] + y.sort(1)[0][:, :2] + best
        return F.interpolate(y.transpose(1, 2), size=5, mode="linear").logsumexp(2)

    return Net(run, layer=nn.Linear(2, 3)), floats(4, 2)


@pytest.mark.parametrize(
    "build", [convolutions, frames, attention, recurrent, used_twice, positions]
)
def test_layers(build):
    torch.manual_seed(0)
    check(*build())


def test_a_tied_embedding_is_clipped_without_a_gradient_for_each_example():
    model = language.Model(blocks=1).requires_grad_()
    x, y = language.tokens(ROWS, 6)
    x[:, 3], y[::2, 4:] = x[:, 1], -100
    program = check(model, (x, y), language.next_token)
    formed = program.manifest.clip_rows * model.embedding.weight.nbytes
    assert read_methods(program.pte)[CLIP].arena_bytes < formed


def test_adapters_with_int8_weights_recomputation_and_lengths():
    """The model does not mask its padding, so each example must get only its own."""
    model = language.Model(blocks=1)
    options = {"quantize": "int8", "recompute": True, "lengths": [4, 8], "per_example": True}
    program = fedet.export(model, language.next_token, language.tokens(BATCH, 8), **options)
    assert program.manifest.clip_rows == BATCH
    rows = [language.tokens(1, 3 + i % 6, seed=i)[0][0] for i in range(ROWS)]
    trainer, each = fedet.Trainer(program), []
    for row in rows:
        trainer.forward_backward(row[None], row[None])
        each.append(np.concatenate([g.ravel() for g in trainer.named_gradients().values()]))
    norms = np.linalg.norm(each, axis=1, keepdims=True)
    limit = float(np.median(norms))
    expected = (each * np.minimum(1, limit / norms)).mean(0)
    actual = private_step(program, [(row, row) for row in rows], limit)
    np.testing.assert_allclose(actual, expected, atol=3e-5 * np.abs(expected).max())


def test_an_example_is_padded_as_if_it_were_alone():
    """Export cannot see that padding counts after the last word, which its example lacks."""

    def run(m, x):
        shown = (x > 0) | (x == 8).any(1, keepdim=True)
        return (m.embed(x) * shown[..., None]).sum(1)

    model = Net(run, embed=nn.Embedding(9, 3))
    program = fedet.export(model, F.cross_entropy, words(8), lengths=[2, 5], per_example=True)
    data = [(x[: 2 if i % 3 else 5], y) for i, (x, y) in enumerate(zip(*words(9), strict=True))]
    limit, expected = in_a_loop(model, F.cross_entropy, data)
    np.testing.assert_allclose(private_step(program, data, limit), expected, atol=1e-6)


def test_each_example_has_its_own_secret_dropout_mask():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(400, 1, bias=False))
    x = torch.ones(4, 400)
    program = fedet.export(model, lambda out, y: out.mean(), (x, x[:, 0]), per_example=True)
    first, second = (private_step(program, (x, x[:, 0]), 1e6) for _ in range(2))
    assert set(first) == {0, 0.5, 1, 1.5, 2}
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("width", [64, 1024])
def test_terms_that_cancel_never_make_a_norm_too_small(width):
    layer = nn.Linear(width, width, False)
    model = Net(lambda m, x: m.layer(x[:, 0]) - m.layer(x[:, 1]), layer=layer)
    torch.manual_seed(0)
    example = torch.randn(2, 2, width), torch.randn(2, width)
    program = fedet.export(model, lambda out, y: (out * y).sum(), example, per_example=True)
    for index in range(40):
        common = torch.randn(1, 1, width) if index % 2 else 1 + torch.rand(1)
        batch = 1000 * common + 0.2 * torch.randn(1, 2, width), torch.randn(1, width)
        assert np.linalg.norm(private_step(program, batch, 0.01)) <= 0.01001


@pytest.mark.parametrize(
    "places",
    [
        lambda ones: ones.cumsum(-1),
        lambda ones: ones.float().cumsum(1).flip(1).long(),
        lambda ones: (ones * torch.arange(5)).topk(5)[1] + ones.amax(1, True) * ones.any(1, True),
    ],
)
def test_what_does_not_depend_on_the_data_is_clipped_at_once_too(places):
    def run(m, x):
        return (m.embed(x) + m.embed(places(torch.ones_like(x)))).tanh().mean(1)

    check(Net(run, embed=nn.Embedding(7, 3)), words(7))


def test_anything_else_runs_one_row_at_a_time():
    embed = nn.Embedding(7, 3, scale_grad_by_freq=True)
    with pytest.warns(fedet.FedetWarning, match="one example at a time.*scale_grad_by_freq"):
        check(Net(lambda m, x: m.embed(x).mean(1), embed=embed), words(7), compiled=False)


def test_losses_with_sums_and_several_means_are_accepted():
    def loss(out, y):
        weighted = F.cross_entropy(out, y, torch.tensor([1.0, 2.0, 5.0]), reduction="sum")
        return weighted + F.binary_cross_entropy(out[:, 0].sigmoid(), y / 2) + out.abs().sum()

    check(nn.Linear(4, 3), floats(4), loss)


def contrastive(out, y):
    return F.cross_entropy(out, y) + F.cross_entropy(out @ out.T, torch.arange(out.shape[0]))


def ranking(out, y):
    return ((out[:, :1] - out[:, 0]) * (y[:, None] - y)).mean()


def with_layer(layer):
    return nn.Sequential(nn.Linear(4, 3), nn.Unflatten(1, (1, 3)), layer, nn.Flatten())


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (with_layer(nn.BatchNorm1d(1)), F.cross_entropy, r"(?s)2 \(BatchNorm1d\).*GroupNorm"),
        (with_layer(nn.InstanceNorm1d(1, track_running_stats=True)), F.cross_entropy, "no noise"),
        (with_layer(Net(lambda _, x: x - x.mean(0))), F.cross_entropy, "model mixes"),
        (with_layer(nn.TransformerEncoderLayer(3, 1, 4)), F.cross_entropy, "batch_first"),
        (nn.Linear(4, 3), contrastive, "loss mixes"),
        (nn.Linear(4, 3), ranking, "loss mixes"),
        (nn.Linear(4, 3), lambda out, y: F.cross_entropy(out, y).sqrt(), "loss mixes"),
        (Net(lambda m, x: contrastive(m.a(x), x[:, 0].gt(0).long()), a=nn.Linear(4, 3)),
         lambda out, y: out, "loss mixes"),
    ],
)  # fmt: skip
def test_mixing_rows_is_refused_with_the_way_out(model, loss, message):
    torch.manual_seed(0)
    with pytest.raises(fedet.ExportError, match=message):
        fedet.export(model, loss, floats(4), per_example=True)
