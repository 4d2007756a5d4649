"""What export promises, and what it refuses."""

import copy
import doctest
import os
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fedet
from fedet.compiler import pipeline
from fedet.compiler.ops.registry import RULES
from tests.compiler.support import Lambda

aten = torch.ops.aten
torch.manual_seed(0)
EXAMPLE = torch.randn(6, 3), torch.randn(6, 3)


def export(model, loss=None, **options):
    return fedet.export(model, loss or nn.MSELoss(), EXAMPLE, **options)


def after_linear(function):
    return nn.Sequential(nn.Linear(3, 3), Lambda(lambda _, x: function(x)))


def test_the_model_and_the_random_state_are_left_as_found():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Dropout())
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        export(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.equal(torch.get_rng_state(), generator)


def test_hooks_and_lists_that_forward_fills_are_left_as_found():
    """Hugging Face models install hooks on their first call, and note that in an attribute."""

    def forward(m, x):
        if not m.hooked:
            m.layer.register_forward_hook(lambda *args: m.seen.append(args[2]))
            m.hooked = True
        m.layer(m.layer(x))
        return m.seen[-2]

    model = Lambda(forward, layer=nn.Linear(3, 3), hooked=False, seen=[])
    predicted = fedet.Trainer(export(model)).predict(EXAMPLE[0])
    assert (model.hooked, model.seen, len(model.layer._forward_hooks)) == (False, [], 0)
    torch.testing.assert_close(torch.from_numpy(predicted), model.layer(EXAMPLE[0]))


def test_a_tensor_that_changes_outside_the_state_is_refused_and_left_as_found():
    model = Lambda(lambda m, x: m.layer(x) * (m.steps.add_(1) < 99), layer=nn.Linear(3, 3))
    model.steps = torch.zeros(())
    with pytest.raises(fedet.ExportError, match=r"Lambda\.steps .* register_buffer"):
        export(model)
    assert model.steps == 0


def test_an_index_that_is_never_zero():
    model = Lambda(lambda m, year: m.table(year - 2000), table=nn.Embedding(30, 3))
    years = torch.arange(2010, 2016)
    trainer = fedet.Trainer(fedet.export(model, nn.MSELoss(), (years, EXAMPLE[1])))
    torch.testing.assert_close(torch.from_numpy(trainer.predict(years)), model(years))


def test_the_docstring_example_runs():
    failed, tried = doctest.testmod(pipeline)
    assert tried and not failed


DIGEST = """
import fedet, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Dropout(), nn.Flatten(),
    nn.Linear(12, 3),
)
batch = torch.randn(4, 2, 8), torch.randint(0, 3, (4,))
print(fedet.export(model, nn.CrossEntropyLoss(), batch).digest)
"""


def test_a_model_gives_the_same_file_in_every_process(capsys):
    """Checkpoints and devices know a program by its digest."""
    exec(DIGEST, {})
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    other = subprocess.check_output([sys.executable, "-c", DIGEST], env=environment, timeout=300)
    assert other.decode() == capsys.readouterr().out


def test_only_an_optimised_program_has_a_delegate():
    for optimize in (True, False):
        program = export(nn.Linear(3, 3), optimize=optimize)
        assert (b"XnnpackBackend" in program.to_bytes()) is optimize
        assert (program.manifest.delegated_flops > 0) is optimize


def test_export_needs_nothing_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert export(nn.Sequential(nn.Linear(3, 17), nn.Linear(17, 3))).manifest.delegated_flops


def test_a_model_wholly_in_eval_mode_gets_one_warning_if_that_matters():
    with pytest.warns(fedet.FedetWarning, match="model.train") as caught:
        export(nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.BatchNorm1d(3)).eval())
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        export(nn.Linear(3, 3).eval())


class ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * 2)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class WarmingUp(Counting):
    start = 500

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return nn.Linear.forward(self, x) * (2 if self.calls > self.start else 1)


def test_a_counter_that_nothing_reads_is_no_obstacle():
    model = WarmingUp(3, 3)
    model.start = -1
    assert export(model).manifest.state and model.calls == 0


REFUSED = {
    r"1 \(Lambda\): aten._local_scalar_dense .* torch.where": lambda: after_linear(
        lambda x: x if x.sum() > 0 else -x
    ),
    r"1 \(Lambda\): aten.index .* depends on the data": lambda: after_linear(
        lambda x: x + x[x > 0].sum()
    ),
    r"1 \(Lambda\): aten.lgamma has no ExecuTorch kernel": lambda: after_linear(torch.lgamma),
    r"1 \(Lambda\), backward: .* NumPy. See test_export.py, line \d+": lambda: after_linear(
        ThroughNumPy.apply
    ),
    "weight is a trainable float64": lambda: nn.Linear(3, 3).double(),
    "bias is a trainable float16": lambda: nn.Linear(3, 3).half(),
    "Nothing is trainable": lambda: nn.Linear(3, 3).requires_grad_(False),
    "No trainable parameter reaches": lambda: after_linear(torch.detach),
    r"the model \(Linear\) fails on the example": lambda: nn.Linear(4, 3),
    "state or randomness outside": lambda: Counting(3, 3),
    r"outside the model's tensors \(WarmingUp.calls\)": lambda: WarmingUp(3, 3),
    "uses Python's random": lambda: after_linear(lambda x: x * (random.random() < 0.999)),
    "uses NumPy's random": lambda: after_linear(lambda x: x * (np.random.rand() < 0.999)),
    "holds TorchScript": lambda: torch.jit.script(nn.Linear(3, 3)),
    "lazy parameters": lambda: nn.LazyLinear(3),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    with pytest.raises(fedet.ExportError, match=message):
        export(REFUSED[message]())


def test_a_loss_that_is_not_a_scalar_is_refused():
    with pytest.raises(fedet.ExportError, match=r"not a float scalar tensor: shape \(6, 3\)"):
        export(nn.Linear(3, 3), nn.MSELoss(reduction="none"))


def test_all_problems_come_at_once():
    model = after_linear(lambda x: x * x.max().item())
    model.append(
        Lambda(lambda m, x: x.lgamma() * m.wide.float(), wide=nn.Parameter(torch.ones(3).double()))
    )
    with pytest.raises(fedet.ExportError) as error:
        export(model)
    for text in (
        "2.wide is a trainable float64",
        "1 (Lambda): aten._local",
        "2 (Lambda): aten.lgamma",
    ):
        assert text in str(error.value)


def test_a_broken_rewrite_is_caught_even_behind_zero_gradients(monkeypatch):
    """As in a fresh LoRA, the zero matrix hides every gradient before it."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    nn.init.zeros_(model[2].weight)
    export(model)
    right = RULES[aten.tanh_backward.default]
    monkeypatch.setitem(RULES, aten.tanh_backward.default, lambda *args: right(*args) * 1.001)
    with pytest.raises(fedet.ExportError, match=r"the gradient of 0\.weight differs") as error:
        export(model)
    assert "2.weight" not in str(error.value)


def test_a_rewrite_that_is_wrong_only_for_short_batches_is_caught(monkeypatch):
    right = RULES[aten.sigmoid_backward.default]

    def wrong(out, grad, y):
        return right(out, grad, y) * (y.shape[0] / 6)

    monkeypatch.setitem(RULES, aten.sigmoid_backward.default, wrong)
    with pytest.raises(fedet.ExportError, match="With 2 rows in training mode"):
        export(after_linear(torch.sigmoid))


@pytest.mark.parametrize("seed", range(2))
def test_rounding_does_not_refuse_a_sound_deep_model(seed):
    torch.manual_seed(seed)
    blocks = [m for _ in range(24) for m in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())]
    program = export(nn.Sequential(nn.Linear(3, 16), *blocks, nn.Linear(16, 3)))
    assert len(program.manifest.variances) == 24
