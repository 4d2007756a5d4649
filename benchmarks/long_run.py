"""What a run_dir costs in a long run, and with many clients that keep state.

    python benchmarks/long_run.py rounds     5,000 rounds of 100 scored clients
    python benchmarks/long_run.py states     2,000 clients with 1 MB of personal tensors each

In `rounds`, one client trains in a round, and the 100 scores come from a stand-in for the clients'
evaluation, so that the run's folder is most of the work. With `--real`, the clients do evaluate.
Bytes written are Linux's count for the process, and take in SQLite's own journal.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn

import fedet
from fedet.server import evaluation

SCORED = 100
RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(8, 4)).astype(np.float32), RANDOM.integers(3, size=8)


def export(model):
    return fedet.export(model, nn.CrossEntropyLoss(), tuple(map(torch.tensor, DATA)))


def sampling(count):
    return FedAvg(fraction_train=1e-9, min_train_nodes=count)


def made_up_scores(run, record):
    scores = {
        client: {"loss": loss, "accuracy": accuracy, "num-examples": 8.0}
        for client, (loss, accuracy) in enumerate(RANDOM.random((SCORED, 2)).tolist())
    }
    return replace(record, client_scores=scores)


def measure(folder, program, parts, rounds, **options):
    """Print the cost of a round at five places in the run, and then that of opening it again."""
    process, marks = psutil.Process(), []

    def mark(_):
        marks.append((time.process_time(), time.perf_counter(), process.io_counters().write_chars))

    def run(**more):
        settings = {"run_dir": folder, "workers": 0, "progress": False}
        fedet.simulate(program, parts, rounds=rounds, **settings, **options, **more)

    run(on_round=mark)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("| Rounds | CPU a round | Time a round | Written a round |\n|---|---|---|---|")
    for part in np.array_split(np.arange(rounds), 5):
        cpu, wall, written = np.subtract(marks[part[-1]], marks[part[0]]) / (len(part) - 1)
        costs = f"{cpu * 1e3:.1f} ms | {wall * 1e3:.1f} ms | {written / 1e3:,.0f} kB"
        print(f"| {part[0] + 1:,} to {part[-1] + 1:,} | {costs} |")
    for path in sorted(Path(folder).iterdir()):
        print(f"{path.name}: {path.stat().st_size / 1e6:,.3f} MB")
    print(f"Peak memory: {peak / 1e3:,.0f} MB")
    for name, call in (("Resuming", run), ("load_run", lambda **_: fedet.load_run(folder))):
        started = time.process_time()
        call(resume=True)
        print(f"{name}: {time.process_time() - started:.1f} s of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["rounds", "states"])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--clients", type=int, default=2000, help="for states")
    parser.add_argument("--real", action="store_true", help="for rounds")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "states":
            model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 7000), nn.Linear(7000, 3))
            parts, options = [DATA] * given.clients, {"personal": ["1.*", "2.*"]}
            rounds = given.rounds or given.clients // 20
            measure(folder, export(model), parts, rounds, strategy=sampling(40), **options)
            return
        parts = [DATA] * SCORED
        if not given.real:
            evaluation.evaluate = made_up_scores
        options = {"strategy": sampling(1), "client_tests": parts}
        measure(folder, export(nn.Linear(4, 3)), parts, given.rounds or 5000, **options)


if __name__ == "__main__":
    main()
