"""Frozen first layers run once for all the epochs of a fit, and only where that changes nothing."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.program.manifest import PREFIX, REST
from fedet.runtime.batches import ORDER, random_stream
from fedet.runtime.session import Session
from tests.compiler.support import Lambda, few, layouts, only
from tests.device.support import with_limits

torch.manual_seed(0)
X, Y = torch.randn(11, 4, 6, 6), torch.randint(3, (11,))


def model_with(between=lambda h: h, norm=nn.Identity()):  # noqa: B008
    def forward(m, x):
        near = m.first(x)
        far = m.second(between(m.norm(near)))
        return m.head(torch.cat([far.mean((2, 3)), near.amax((2, 3))[:, :2], x[:, 0, 0]], 1))

    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8).eval(), nn.ReLU6())
    second = nn.Sequential(nn.Conv2d(8, 32, 5, padding=2), nn.Hardswish(), nn.MaxPool2d(2))
    model = Lambda(forward, first=first, norm=norm, second=second).requires_grad_(False)
    model.head = nn.Linear(40, 3)
    return model


def prefix_calls(model, size, data=(X, Y), optimize=True, **options):
    """Train for three epochs beside the plain loop, and count the runs of the prefix."""
    program = fedet.export(model, F.cross_entropy, (X[:size], Y[:size]), optimize=optimize)
    trainer, calls, prefix = fedet.Trainer(program), [], Session.prefix
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "prefix", lambda *args: calls.append(0) or prefix(*args))
        trainer.fit(data, epochs=3, lr=0.1, seed=0, **options)
    model, rng = copy.deepcopy(model), random_stream(0, ORDER)
    optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
    for rows in (r for _ in range(3) for r in torch.tensor(rng.permutation(11)).split(size)):
        optimizer.zero_grad()
        F.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    np.testing.assert_allclose(
        trainer.weights["head.weight"], model.head.weight.detach(), atol=1e-5
    )
    return len(calls)


@few(4)
@given(st.sampled_from([4, 1, 3]), layouts, st.booleans())
def test_the_prefix_runs_in_the_first_epoch_alone(size, chosen, optimize):
    with only(chosen):
        assert prefix_calls(model_with(), size, optimize=optimize) == -(-11 // size)


@pytest.mark.parametrize(
    "model",
    [
        model_with(lambda h: h - h.mean(0)),
        model_with(lambda h: h + h.flip(0)),
        model_with(lambda h: h.softmax(0)),
        model_with(lambda h: h * len(h)),
        model_with(lambda h: h + torch.arange(h.shape[0]).view(-1, 1, 1, 1)),
        model_with(lambda h: h.reshape(8, -1, 6, 6).transpose(0, 1)),
        model_with(lambda h: h.clamp(max=h.shape[0])),
        model_with(lambda h: (torch.ones(len(h), len(h)) @ h.flatten(1)).view_as(h)),
        model_with(norm=nn.BatchNorm2d(8)),
    ],
    ids=[
        "mean",
        "flip",
        "softmax",
        "size",
        "position",
        "reshape",
        "limit",
        "product",
        "live BatchNorm",
    ],
)
def test_what_depends_on_the_batch_is_never_kept(model):
    assert PREFIX not in fedet.export(model, F.cross_entropy, (X[:4], Y[:4])).signatures


def test_nothing_is_kept_without_room_or_of_examples_that_may_change():
    assert prefix_calls(model_with(), 4, cache_bytes=1000) == 0
    assert prefix_calls(model_with(), 4, data=Examples()) == 0


def test_a_devices_memory_limit_caps_what_is_kept(tmp_path, monkeypatch):
    program = fedet.export(model_with(), F.cross_entropy, (X[:4], Y[:4]))
    calls, prefix = [], Session.prefix
    monkeypatch.setattr(Session, "prefix", lambda *args: calls.append(0) or prefix(*args))
    methods = program.signatures
    needed = program.working_memory + methods[PREFIX].arena_bytes + methods[REST].arena_bytes
    needed += len(X) * methods[PREFIX].outputs[0].shape[1] * 4
    states = []
    for limit, runs in ((needed - 1, 0), (needed, 3)):
        device = with_limits(tmp_path / str(limit), f"max-memory = {limit}")
        client = fedet.ExecuTorchClient(program, (X, Y), device=device)
        states.append(client.fit(client.get_parameters(), {"epochs": 3, "shuffle": False})[0])
        assert len(calls) == runs
    for without, kept in zip(*states, strict=True):
        np.testing.assert_allclose(without, kept, atol=1e-6)


class Examples:
    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return X[i], Y[i]
