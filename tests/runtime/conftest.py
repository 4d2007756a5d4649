import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedet
from fedet.runtime import bindings

# Before any test module imports ExecuTorch's training extension, which would slow XNNPACK and
# change its rounding in this process, and not in the ones that tests start.
bindings.native()


class Case:
    """A small classifier with a frozen layer, its program, and the plain PyTorch loop."""

    def __init__(self, loss):
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 6), nn.Linear(6, 4)
        self.model, self.loss = nn.Sequential(*layers), loss
        self.model[3].requires_grad_(False)
        self.x, self.y = torch.randn(70, 2, 4, 4), torch.randint(0, 4, (70,))
        self.program = fedet.export(self.model, loss, (self.x[:32], self.y[:32]))

    def data(self, count=70):
        return self.x[:count].numpy().copy(), self.y[:count].numpy().copy()

    def reference(self, count, epochs=2, kind=torch.optim.SGD, hook=None, size=32, **options):
        model = copy.deepcopy(self.model)
        trainable = {n: p for n, p in model.named_parameters() if p.requires_grad}
        optimizer, total = kind(trainable.values(), **options), 0.0
        for _ in range(epochs):
            for x, y in zip(self.x[:count].split(size), self.y[:count].split(size), strict=True):
                optimizer.zero_grad()
                loss = self.loss(model(x), y)
                loss.backward()
                if hook:
                    hook(trainable)
                optimizer.step()
                total += loss.item() * len(x)
        return {n: p.detach().numpy() for n, p in trainable.items()}, total / (epochs * count)

    @staticmethod
    def assert_close(actual, expected, tolerance=1e-4):
        assert list(actual) == list(expected)
        for name, value in expected.items():
            assert np.abs(actual[name] - value).max() <= tolerance * np.abs(value).max(), name


@pytest.fixture(scope="session")
def case():
    return Case(nn.CrossEntropyLoss())


@pytest.fixture(scope="session")
def own_loss_case():
    return Case(lambda out, y: (out.logsumexp(1) - out.gather(1, y[:, None])[:, 0]).sum() ** 0.5)


@pytest.fixture
def trainer(case):
    return fedet.Trainer(case.program, threads=1)
