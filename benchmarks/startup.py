"""From a fresh process to the end of its first step: `python -m benchmarks.startup --help`.

Each side imports what it needs, reads its model from a file, and trains on one batch on one thread.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fedet
from benchmarks import tables
from benchmarks.peers import builder
from benchmarks.workloads import BATCHES

MODELS = "lenet", "sensor", "resnet8", "mobilenet_v2"
FEDET = """
import fedet, numpy
batch = tuple(numpy.load("batch.npz").values())
fedet.Trainer(fedet.load("model.pte"), threads=1).fit(batch, momentum=0.9)
"""
EAGER = """
import torch, numpy
x, y = map(torch.from_numpy, numpy.load("batch.npz").values())
torch.set_num_threads(1)
model = torch.load("model.pt", weights_only=False)
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
torch.nn.functional.cross_entropy(model(x), y).backward()
optimizer.step()
"""


def seconds(script, folder):
    """Until the script says that its step is done. Leaving the interpreter does not count."""
    root = str(Path(__file__).parents[1])  # The saved models name their classes there.
    variables = os.environ | {"FEDET_RUNTIME": "lean", "PYTHONPATH": root}
    command, start = [sys.executable, "-c", script + "print(flush=True)"], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        taken = time.perf_counter() - start
    if process.returncode:
        sys.exit("A step failed.")
    return taken


def measure(name, rounds):
    """The median of each side, after a round that fills the system's cache of files."""
    torch.manual_seed(0)
    model, loss, make = builder(name)()
    batch = make(BATCHES.get(name, 32))
    with tempfile.TemporaryDirectory() as folder:
        fedet.export(model, loss, batch, progress=False).save(Path(folder, "model.pte"))
        torch.save(model, Path(folder, "model.pt"))
        np.savez(Path(folder, "batch.npz"), *batch)
        turns = [[seconds(script, folder) for script in (FEDET, EAGER)] for _ in range(rounds + 1)]
    own, eager = map(statistics.median, zip(*turns[1:], strict=True))
    return [f"`{name}`", f"{own:.2f}", f"{eager:.2f}", f"{own / eager:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = [measure(name, options.rounds) for name in options.models]
    print(tables.table("Start-up", ["Model", "fedet, s", "Eager, s", "Ratio"], rows))


if __name__ == "__main__":
    main()
