"""A very large weight is multiplied some rows at a time, so that it is never packed whole."""

import pytest
import torch
from torch import nn

import fedet
from fedet.compiler.ops import matmul
from tests.compiler.support import Lambda, check_layer


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(matmul, "_TILE", 2**9)


def weight(*shape):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 8)


LAYERS = {
    "wide": lambda: nn.Linear(70, 100),
    "narrow": lambda: nn.Sequential(nn.Linear(70, 700), nn.Linear(700, 3)),
    "by column": lambda: Lambda(lambda m, x: x @ m.w, w=weight(70, 90)),
    "on the left": lambda: Lambda(lambda m, x: (m.w @ x.T).T, w=weight(90, 70)),
    "tied": lambda: Lambda(lambda m, x: (x @ m.w).tanh() @ m.w.T, w=weight(70, 90)),
    "recurrent": lambda: Lambda(lambda m, x: m.cell(x), cell=nn.GRUCell(70, 40)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_tiles_give_pytorchs_numbers(name):
    check_layer(LAYERS[name](), (70,))


def test_tiles_take_less_memory_and_can_be_clipped_by_example(monkeypatch):
    def export():
        model = nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 200), nn.Linear(200, 3))
        batch = torch.randn(4, 8), torch.tensor([0, 1, 2, 0])
        return fedet.export(model, nn.CrossEntropyLoss(), batch, per_example=True)

    tiled = export()
    monkeypatch.undo()
    assert tiled.manifest.delegate_bytes < export().manifest.delegate_bytes / 4
