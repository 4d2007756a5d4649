"""Long sums are about as accurate as PyTorch's, measured against float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.compiler.check import differences
from fedet.compiler.eager import in_float64
from fedet.compiler.ir.graph import aten
from fedet.compiler.ops.layout import LAYOUTS
from fedet.compiler.ops.registry import RULES
from fedet.runtime.bindings import quiet
from tests.compiler.ops.sweep.case import Case
from tests.compiler.support import Lambda, only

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


@pytest.mark.parametrize("length", [300, 997, 2 * 997, 4000, 18_432])
def test_the_mean_of_equal_terms(length):
    """They all round the same way, so the error of one run grows as fast as its length."""

    def means(row, factor):
        given = row.expand(length, -1) * torch.ones(length, 1)
        blocks = (x[:, :width] for x in (given, given @ factor) for width in (1, 3, 32))
        return [block.mean(0) for block in blocks]

    torch.manual_seed(0)
    operands = [1 + torch.rand(32), torch.eye(32)]
    with quiet():
        results = Case(means, operands).compile()(operands)
    for result in results:
        torch.testing.assert_close(result, operands[0][: len(result)], rtol=4e-6, atol=0)


def mostly_bias(norm):
    """A convolution of an image that is nearly blank, whose bias has a gradient of zero."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.Tanh())
    nn.init.uniform_(model[0].bias, 1, 2)
    x = torch.randn(3, 2, 39, 31) * (torch.rand(3, 1, 39, 31) < 0.01)
    return model, (x, torch.randn(3, 4, 37, 29))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.GroupNorm(4, 4)], ids=["batch", "group"])
def test_normalising_a_map_that_is_mostly_its_bias(norm, layout):
    model, (x, y) = mostly_bias(copy.deepcopy(norm))
    with only(layout):
        trainer = fedet.Trainer(fedet.export(model, F.mse_loss, (x, y)))
    for rows in (1, 3):
        trainer.forward_backward(x[:rows], y[:rows])
        exact = model.double()(x[:rows].double()).detach()
        np.testing.assert_allclose(trainer.outputs[1], exact, atol=2e-5, rtol=0)
        assert np.abs(trainer.named_gradients()["0.bias"]).max() < 2e-6


def test_normalising_a_column_that_never_changes():
    torch.manual_seed(0)
    x = (10_000 * (1 + torch.rand(8))).expand(200, 8).clone().requires_grad_()
    case = Case(lambda x: F.batch_norm(x, None, None, training=True), [x])
    with quiet():
        results = case.compile()([x.detach()])
    for ours, exact in zip(results, case.eager([x.detach().double()]), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-3, atol=1e-3)


def test_a_small_fault_in_a_gradient_of_zero_is_still_caught(monkeypatch):
    rule = RULES[aten.convolution_backward.default]

    def faulty(*args):
        for_x, for_weight, for_bias = rule(*args)
        return for_x, for_weight, for_bias + 1e-4

    monkeypatch.setitem(RULES, aten.convolution_backward.default, faulty)
    model, example = mostly_bias(nn.BatchNorm2d(4))
    with pytest.raises(fedet.ExportError, match=r"gradient of 0\.bias differs"):
        fedet.export(model, F.mse_loss, example)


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
    layers = nn.Linear(3, 4), nn.BatchNorm1d(2), nn.ReLU(True), nn.Conv1d(2, 2, 2), nn.PReLU()
    model, x = (
        nn.Sequential(*layers, nn.Unflatten(2, (1, 3)), nn.Conv2d(2, 2, 1)),
        torch.randn(5, 2, 3),
    )
    with in_float64():
        output = model(x)
        (gradient,) = torch.autograd.grad(output.softmax(1)[:, 0].sum(), model[0].weight)
    assert model[1].running_mean.any() and gradient.any()
    torch.testing.assert_close(output, model.double()(x.double()), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("ours", "passes"), [(1.0, True), (0.9998, True), (1.00045, False), (0.99955, False)]
)
def test_a_result_may_be_only_the_tolerance_less_accurate_than_pytorchs(ours, passes):
    actual, coarse, exact = ({"sum": np.array(value)} for value in (ours, 1.0003, 1.0))
    assert (not differences(actual, coarse, lambda off_by: coarse if off_by else exact)) is passes
