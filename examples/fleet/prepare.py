"""The workstation's part: export the model, and write each node's share of the digits.

python examples/fleet/prepare.py FOLDER [NODES]
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedet
from fedet.data import digits


def prepare(folder, nodes=2):
    """Write `model.pte`, and `nodeN/data/{train,test}/{x,y}.npy` for each node."""
    train, test = digits()
    torch.manual_seed(0)
    model = nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(1, 8, 3, padding=1, bias=False),
            norm=nn.BatchNorm2d(8),
            relu=nn.ReLU(),
            flatten=nn.Flatten(),
            head=nn.Linear(8 * 8 * 8, 10),
        )
    )
    batch = tuple(torch.from_numpy(array[:32]) for array in train)
    fedet.export(model, nn.CrossEntropyLoss(), batch).save(folder / "model.pte")
    for node in range(nodes):
        for split, arrays in (("train", train), ("test", test)):
            share = folder / f"node{node}" / "data" / split
            share.mkdir(parents=True, exist_ok=True)
            for name, array in zip("xy", arrays, strict=True):
                np.save(share / name, array[node::nodes])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    prepare(Path(sys.argv[1]), *map(int, sys.argv[2:]))
