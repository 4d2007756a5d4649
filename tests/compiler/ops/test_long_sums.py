"""Sums over a vocabulary are about as accurate as PyTorch's, measured against float64."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.compiler.check import differences
from fedet.compiler.eager import InFloat64
from fedet.runtime.bindings import quiet
from tests.compiler.ops.sweep.case import Case
from tests.compiler.support import Lambda

SUMS = {
    "rows": lambda x, w: x.sum(1),
    "columns": lambda x, w: w.mean(0),
    "of a product": lambda x, w: [(x[:, :8] @ w.T).sum(1), (w @ x[:, :8].T).mean(0)],
    "product": lambda x, w: x @ w,
    "running": lambda x, w: x.cumsum(1),
    "spread": lambda x, w: [x.var(1), x.norm(dim=1)],
    "softmax": lambda x, w: [(3 * x).log_softmax(1).exp(), (3 * x).softmax(1)],
    "cross-entropy": lambda x, w: F.cross_entropy(
        x[:, :8] @ w.T, torch.arange(4), reduction="none"
    ),
    "smoothed": lambda x, w: F.cross_entropy(3 * x, torch.arange(4), label_smoothing=0.1),
    "logsumexp": lambda x, w: (3 * x).logsumexp(1),
    "normalised": lambda x, w: [
        F.layer_norm(x, x.shape[1:]),
        F.batch_norm(w, None, None, training=True),
    ],
    "pooled": lambda x, w: F.adaptive_avg_pool2d(x[:, :50_000].view(4, 200, 250), 1),
    "convolved": lambda x, w: F.conv1d(x[None], w[:6].view(4, 4, 3)),
}


@pytest.mark.parametrize(("length", "optimize"), [(50_000, True), (50_021, True), (50_000, False)])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum(name, length, optimize):
    torch.manual_seed(0)
    operands = [torch.randn(4, length) + 1, 0.1 * torch.randn(length, 8) + 1]
    case = Case(SUMS[name], [operand.clone().requires_grad_() for operand in operands])
    with quiet():
        results = case.compile(optimize=optimize)(operands)
    exact = case.eager([operand.double() for operand in operands])
    for ours, theirs, right in zip(results, case.eager(operands), exact, strict=True):
        ours, theirs = ((x.view_as(right) - right).abs().max().item() for x in (ours, theirs))
        assert ours <= max(4 * theirs, 1e-6 * right.abs().max().item())


def test_a_fresh_adapter_under_a_vocabulary_exports():
    torch.manual_seed(0)
    adapter, head = nn.Linear(32, 32, bias=False), nn.Linear(32, 50_257).requires_grad_(False)
    nn.init.zeros_(adapter.weight)
    head.weight.normal_(1, 0.1)  # Trained embeddings share a large mean.
    head.bias.normal_(0, 3)
    example = torch.randn(8, 32), torch.randint(0, 50_257, (8,))
    assert fedet.export(nn.Sequential(adapter, head), F.cross_entropy, example).manifest.state


def test_a_sum_that_grows_with_the_batch():
    torch.manual_seed(0)
    model = Lambda(lambda m, x: m.layer(x).tanh().mean(1), layer=nn.Linear(3, 2))
    example = torch.randn(5, 2000, 3), torch.randn(5, 2)
    assert fedet.export(model, nn.MSELoss(), example).manifest.state


def test_the_finer_reference_runs_a_float32_model_in_float64():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True)), torch.randn(5, 3)
    with InFloat64():
        output = model(x)
        (gradient,) = torch.autograd.grad(output.softmax(1)[:, 0].sum(), model[0].weight)
    assert model[1].running_mean.any() and gradient.any()
    torch.testing.assert_close(output, model.double()(x.double()), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("ours", "passes"), [(1.0, True), (0.9998, True), (1.00045, False), (0.99955, False)]
)
def test_a_result_may_be_only_the_tolerance_less_accurate_than_pytorchs(ours, passes):
    actual, coarse, exact = ({"sum": np.array(value)} for value in (ours, 1.0003, 1.0))
    assert (not differences(actual, coarse, lambda: coarse, exact=lambda: exact)) is passes
