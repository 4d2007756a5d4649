"""Steps on large tables, against the plain PyTorch loop."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedet
from fedet.runtime.session import Session
from tests import fleet

ROWS = 9000


class Ranker(nn.Module):
    """Tables that are padded, used twice, one column wide, indexed, and also read whole."""

    def __init__(self):
        super().__init__()
        self.items, self.bias = nn.Embedding(ROWS, 8, padding_idx=0), nn.Embedding(ROWS, 1)
        self.users, self.tags = nn.Parameter(torch.randn(ROWS, 8)), nn.Embedding(300, 8)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        user = self.items(x[:, 2:]).mean(1) + self.users[x[:, 0] - 5] + self.tags(x[:, 0] % 300)
        score = (self.norm(user) * self.items(x[:, 1])).sum(1) + self.bias(x[:, 1])[:, 0]
        return score + self.tags.weight.mean()


@pytest.fixture(scope="module")
def ranker():
    torch.manual_seed(0)
    model, y = Ranker(), torch.randn(21)
    x = torch.randint(0, 12, (21, 6)) * 700  # Rows repeat within a batch and between batches.
    return model, x, y, fedet.export(model, nn.MSELoss(), (x[:8], y[:8]))


@pytest.mark.parametrize(
    ("options", "is_sparse"),
    [({}, True), ({"momentum": 0.9}, False), ({"weight_decay": 0.1}, False)],
)
def test_the_tables_train_as_in_pytorch(ranker, options, is_sparse, monkeypatch):
    model, x, y, program = ranker
    trainer, model = fedet.Trainer(program), copy.deepcopy(model)
    assert set(trainer._session.tables) == {"items.weight", "bias.weight", "users"}
    monkeypatch.delattr(Session, "forward_backward" if is_sparse else "backward_apart")
    trainer.fit((x, y), epochs=2, lr=0.02, lr_schedule="linear", shuffle=False, **options)

    optimizer = torch.optim.SGD(model.parameters(), **options)
    for step, (xs, ys) in enumerate([*zip(x.split(8), y.split(8), strict=True)] * 2):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 6)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(xs), ys).backward()
        optimizer.step()
    fleet.assert_close(trainer.state_dict(), fleet.state_of(model))


@pytest.mark.parametrize("cause", [fedet.NonFiniteError, KeyboardInterrupt])
def test_a_failed_fit_puts_the_rows_back(ranker, cause):
    _, x, y, program = ranker
    trainer, steps = fedet.Trainer(program), iter(range(4))
    before = trainer.state_dict()

    def interrupt():
        if next(steps) == 3:
            raise KeyboardInterrupt

    options = {"should_stop": interrupt} if cause is KeyboardInterrupt else {"lr": 1e37}
    with pytest.raises(cause):
        trainer.fit((x, y), epochs=3, **options)
    fleet.assert_same(trainer.state_dict(), before)


def test_a_table_that_the_last_step_ruins_is_noticed():
    model, x = nn.Embedding(ROWS, 8), torch.arange(4)
    trainer = fedet.Trainer(
        fedet.export(model, lambda out, y: (out * y[:, None]).sum(), (x, x / 1))
    )
    assert trainer._session.tables
    with pytest.raises(fedet.NonFiniteError, match="weight is not finite"):
        trainer.fit((x, np.full(4, 1e3)), lr=1e37)
    fleet.assert_same(trainer.state_dict(), fleet.state_of(model))
