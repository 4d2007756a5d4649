"""A client copies its weights twice in a round: into the program, and out as the reply."""

import tracemalloc

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from torch import nn

import fedet
from fedet.simulation.grid import claim_identity

DATA = np.ones((2, 1000), np.float32), np.zeros(2, np.int64)
SIZE = 4_000_000


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    return fedet.export(nn.Linear(1000, 1000), nn.CrossEntropyLoss(), DATA)


@pytest.mark.parametrize("device", [False, True])
def test_a_round_allocates_one_copy(program, tmp_path, device):
    claim_identity()
    app = fedet.client_app(lambda _: fedet.ExecuTorchClient(program, DATA))
    context = Context(1, 0, {"fedet-device": str(tmp_path)} if device else {}, RecordDict(), {})
    arrays = fedet.initial_arrays(program)
    peaks = []
    for _ in range(2):
        request = Message(RecordDict({"arrays": arrays, "config": ConfigRecord()}), 0, "train")
        tracemalloc.start()
        arrays = app(request, context).content["arrays"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert SIZE <= peaks[-1] < 1.3 * SIZE  # Comparing it with the initial model takes a quarter.
