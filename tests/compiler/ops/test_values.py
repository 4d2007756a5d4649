"""Values unlike the example's: negative, zero, tied, constant, very large and very small."""

import random

import pytest
import torch
from torch.nn import functional as F

import fedet
from fedet.compiler.ops.registry import DECOMPOSITIONS
from tests.compiler.ops.sweep.case import Case
from tests.compiler.ops.sweep.database import OPERATORS, cases
from tests.compiler.ops.sweep.judge import Verdict, judge

# Where ExecuTorch's own kernel differs from PyTorch's, or there is none.
REWRITTEN = {
    torch.float32: "sort median cummax logcumsumexp hypot diagonal std var sigmoid gather take "
    "scatter_reduce.amin scatter_reduce.prod index_reduce.mean index_fill searchsorted "
    "nn.functional.huber_loss nn.functional.normalize nn.functional.ctc_loss",
    torch.int64: "remainder fmod div.trunc_rounding floor pow bitwise_left_shift argsort bincount",
    torch.uint8: "bitwise_right_shift scatter_reduce.amin",
    torch.float64: "native_group_norm",
    torch.float16: "var nn.functional.layer_norm nn.functional.embedding_bag",
    torch.bfloat16: "sum",
}


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, dtype) for dtype, names in REWRITTEN.items() for n in names.split()]
)
def test_a_rewritten_operator_matches(name, dtype):
    verdicts = [judge(case, dtype) for case in cases(name, dtype, 2)]
    assert set(verdicts) == {(Verdict.MATCHES, "")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_no_drawn_operator_is_silently_wrong(dtype):
    names = random.Random(0).sample(sorted(OPERATORS), 30)
    verdicts = {name: judge(case, dtype) for name in names for case in cases(name, dtype, 1)}
    assert len(verdicts) > 10
    assert not {name: why for name, (verdict, why) in verdicts.items() if verdict == Verdict.SILENT}


def shift_in_place(x):
    x = x.clone()
    x >>= 2
    x <<= 1
    return x


SCALES, ZEROS = torch.linspace(0.05, 0.3, 6), torch.arange(6, dtype=torch.int32)
EXPRESSIONS = {
    "hours": (torch.int64, lambda x: [(x - 5) % 24, x % -7, x // -3, 100 % (x | 1), x**3]),
    "shifts": (torch.int32, lambda x: [x >> 4, x << 3, x >> 40, 1 << x, shift_in_place(x)]),
    "bytes": (torch.uint8, lambda x: [x >> 4, x % 7, x > 2.5, x == 0.5, x - 7, x * 0.5, x / 2]),
    "against floats": (torch.int64, lambda x: [x >= 0.5, x != 1.5, x.clamp(-0.5, 2.5), x % 2.5]),
    "stable sort": (torch.float32, lambda x: x.flatten().sort(stable=True, descending=True)),
    "long sort": (torch.float32, lambda x: x.repeat(1, 9).sort(dim=1, stable=True)),
    "count": (torch.float32, lambda x: [(x.repeat(n, 9) > 0).float().sum().long() for n in (7, 9)]),
    "counts": (torch.float32, lambda x: (x.repeat(41, 1) > 0).float().sum(0).long()),
    "count of predictions": (
        torch.float32,
        lambda x: (
            (x.detach().clamp(-1, 1).round() @ torch.ones(6, 2)).sign().repeat(41, 1).sum(0).long()
        ),
    ),
    "square in a branch": (torch.float32, lambda x: torch.where(x.abs() < 1, x**2 / 2, x.abs())),
    "tanh gelu": (torch.float32, lambda x: F.gelu(x.detach(), approximate="tanh")),
    "tables in float64": (
        torch.float64,
        lambda x: [F.embedding(ZEROS // 2, x.repeat(n, 1), padding_idx=1) for n in (1, 100)],
    ),
    "pooling in float16": (
        torch.float16,
        lambda x: F.avg_pool2d(
            torch.cat([x, -0.9 * x], 1).repeat(1, 9, 1), (36, 12), divisor_override=1
        ),
    ),
    "undefined": (
        torch.float32,
        lambda x: [x.log().exp(), x.sqrt().maximum(x), x.minimum(x.sqrt()), x.log().relu()],
    ),
    "fake quantisation": (
        torch.float32,
        lambda x: [
            torch.fake_quantize_per_tensor_affine(x, 0.2, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, SCALES[1], ZEROS[1], 0, 15),
            # Past int64, PyTorch's own kernel overflows.
            torch.fake_quantize_per_channel_affine(x.clamp(-1e9, 1e9), SCALES, ZEROS, 1, 0, 15),
        ],
    ),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_matches(name):
    dtype, function = EXPRESSIONS[name]
    x = torch.arange(6, 30).view(4, 6).to(dtype).requires_grad_(dtype.is_floating_point)
    assert judge(Case(function, [x]), dtype) == (Verdict.MATCHES, "")


def test_the_sweep_finds_a_kernel_that_is_wrong_only_on_other_values(monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, torch.ops.aten.remainder.Scalar, torch.fmod)
    verdict, why = judge(Case(lambda x: x % 24, [torch.arange(5)]), torch.int64)
    assert verdict == Verdict.SILENT and why.startswith("negative")


def test_ties_in_a_long_sort_keep_their_order():
    def loss(risk, days, **options):
        return risk[days.argsort(descending=True, **options)].logcumsumexp(0).mean()

    torch.manual_seed(0)
    model, batch = torch.nn.Linear(3, 1), (torch.randn(40, 3), torch.randint(0, 4, (40,)).float())
    result = fedet.Trainer(fedet.export(model, loss, batch)).evaluate(batch)
    assert result.loss == pytest.approx(loss(model(batch[0]), batch[1], stable=True).item(), 1e-5)
