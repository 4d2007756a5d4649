"""Export's last check, which shares no set-up with the capture, and models that need care in it."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.compiler import check_parity, snapshot
from fedet.compiler.task import Task
from tests.compiler.support import Lambda

torch.manual_seed(0)
X, Y = torch.randn(6, 5) + 3, torch.randint(3, (6,))
SOURCE = """
class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))
        self.drop, self.head = nn.Dropout(), nn.Linear(5, 3)

    def forward(self, x):
        centred = x - self.centre.clone()
        if self.training:
            self.centre.mul_(0.9).add_(x.mean(0), alpha=0.1)
        return self.head(self.drop(centred))
"""


def centred(**names):
    exec(SOURCE, names := {"torch": torch, "nn": nn} | names)
    return names["Centred"]()


@pytest.mark.parametrize("names", [{}, {"__name__": "code"}, {"__name__": "types"}])
def test_it_does_not_matter_which_module_a_class_claims(names):
    model = centred(**names)
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, (X, Y)))
    trainer.fit((X, Y))
    np.testing.assert_allclose(trainer.state_dict()["centre"], 0.1 * X.mean(0), rtol=1e-6)
    assert model.training and not model.centre.any()


def while_running(change):
    """A set-up that alters the model for the capture and for the checks that share it."""
    running = Task.running

    @contextlib.contextmanager
    def faulty(task, *, training):
        with running(task, training=training):
            change(task.model)
            yield

    return Task, "running", faulty


def without_the_bias(task, *args, init=Task.__init__):
    init(task, *args)
    del task.parameters["head.bias"]


FAULTS = {
    "the modes stay changed": (snapshot, "_is_pythons_own", lambda kind: kind.__name__[0] == "C"),
    "a buffer never moves": while_running(lambda model: setattr(model, "training", False)),
    "dropout is off": while_running(lambda model: setattr(model.drop, "p", 0.0)),
    "eval mode is never set": while_running(lambda model: setattr(model, "eval", lambda: None)),
    "a parameter is left out": (Task, "__init__", without_the_bias),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_set_up_is_caught(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(fedet.ExportError, match="plain loop"):
        fedet.export(centred(), F.cross_entropy, (X, Y))


@pytest.mark.parametrize("frozen", [True, False])
def test_a_running_mean_that_is_zero_but_for_rounding_is_no_mismatch(frozen):
    """No trainable weight comes before it, so nudging those alone would show no rounding."""
    torch.manual_seed(0)
    x = torch.randn(16, 8, 9)
    before = [nn.BatchNorm1d(8), nn.Conv1d(8, 8, 1, bias=False)] if frozen else []
    features = nn.Sequential(*before, nn.BatchNorm1d(8)).requires_grad_(False)
    model = nn.Sequential(features, nn.Flatten(), nn.Linear(72, 3))
    example = x - x.mean((0, 2), keepdim=True), torch.randint(3, (16,))
    for _ in range(2):  # Then the statistics start from what rounding has left in them.
        assert fedet.export(model, F.cross_entropy, example).manifest.buffers
        torch.optim.swa_utils.update_bn([example], model)


def invariance(scores, y):
    scale = torch.ones(1, requires_grad=True)
    loss = F.cross_entropy(scores * scale, y)
    return loss + torch.autograd.grad(loss, scale, create_graph=True)[0].square().sum()


def slopes(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.head(x).tanh().sum(), x, create_graph=True)[0][:, :3]


@pytest.mark.parametrize(
    ("forward", "loss"), [(lambda m, x: m.head(x), invariance), (slopes, F.cross_entropy)]
)
def test_a_loss_or_a_model_that_takes_gradients_itself(forward, loss):
    model = Lambda(forward, head=nn.Linear(5, 3))
    trainer = fedet.Trainer(check_parity(model, loss, (X, Y)))
    assert trainer.evaluate((X, Y)).loss == pytest.approx(loss(model(X), Y).item(), rel=1e-5)
