"""What an export says about an operator that it cannot compile, or that differs."""

import pytest
import torch
from torch import nn

import fedet
from fedet.compiler.ops.registry import RULES
from tests.compiler.support import Lambda


def refusal(function):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 3) for _ in range(4)]
    model = nn.Sequential(*layers[:2], Lambda(lambda _, x: function(x)), *layers[2:])
    with pytest.raises(fedet.ExportError) as error:
        fedet.export(model, nn.MSELoss(), (torch.randn(4, 3), torch.randn(4, 3)))
    return str(error.value).splitlines()[1:]


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (lambda x: x * x.kthvalue(2, 1, True).values, ["kthvalue.default(float32, k=2", "of sort"]),
        (lambda x: x * (x[0] > 0).long().bincount()[0], ["bincount.default(int64)", "minlength"]),
        (lambda x: x * torch.linalg.svdvals(x).sum(), ["svd.default(float32", "power iterations"]),
        (lambda x: x @ (x.T @ x).inverse(), ["inv_ex.default(float32", "beforehand"]),
        (lambda x: x * nn.functional.one_hot(x.argmax(1))[:, :1], ["give num_classes"]),
        (lambda x: x * nn.functional.avg_pool1d(x.long(), 3), ["integers", ".float()"]),
        (lambda x: x + torch.fft.fft(x).abs(), ["fft", "cosine and sine"]),
    ],
)
def test_a_refusal_names_the_layer_the_variant_and_a_way_round(function, parts):
    first = refusal(function)[0]
    assert first.startswith("- 2 (Lambda)")
    assert [part for part in parts if part not in first] == [], first


def test_a_kernel_that_fails_is_named_with_its_layer():
    first = refusal(lambda x: x * (x[:, 0].abs() + 9).long().bincount(minlength=3)[:3])[0]
    assert first.startswith("- 2 (Lambda): ExecuTorch's kernel for scatter_add refuses")


@pytest.mark.parametrize(
    ("op", "layer"), [("gelu", "2 (Lambda)"), ("tanh_backward", "2 (Lambda), backward")]
)
def test_a_mismatch_names_the_first_operator_in_two_lines(monkeypatch, op, layer):
    overload = getattr(torch.ops.aten, op).default
    right = RULES[overload]
    monkeypatch.setitem(RULES, overload, lambda *args: right(*args) * 1.01)
    first, second = refusal(lambda x: nn.functional.gelu(x.sin()).tanh())
    assert first.startswith(f"- {layer}: aten.{op} is the first operator that differs")
    assert "results differ" in second
