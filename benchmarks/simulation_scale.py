"""One run over many small clients, measured from the inside.

`benchmarks.simulation` runs this module in a fresh process, and reads the JSON that it prints.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.data import iid

OPTIONS = {"lr": 0.02, "momentum": 0.9}


class Repeated:
    """A population of any size, which shares the data of `parts`."""

    def __init__(self, parts, clients):
        self.parts, self.clients = parts, clients

    def __len__(self):
        return self.clients

    def __getitem__(self, index):
        return self.parts[index % len(self.parts)]


class Timed(list):
    """Partitions that have each worker which loads them time its training, in `folder`."""

    def __init__(self, parts, folder):
        super().__init__(parts)
        self.folder = folder

    def __reduce__(self):
        return time_training, (list(self), self.folder)


def time_training(parts, folder):
    """Add up the CPU time of each `Trainer.fit` in a file that the benchmark can read."""
    total = memoryview(np.memmap(folder / str(os.getpid()), np.float64, "w+", shape=1))
    fit = fedet.Trainer.fit

    def timed(*arguments, **options):
        started = time.thread_time()
        result = fit(*arguments, **options)
        total[0] += time.thread_time() - started
        return result

    fedet.Trainer.fit = timed
    return parts


def processes():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def peak_memory(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def measure(folder, timings, *, model, clients, cohort, rounds, workers, family, lazy):
    """Seconds are for each client trained, after the first round.

    The training is timed within the rounds, so its CPU time is a part of theirs.
    """
    x, y = (np.load(folder / f"train-{axis}.npy") for axis in "xy")
    if model == "tiny":
        x = x.reshape(-1, 4, 7, 4, 7).mean(axis=(2, 4)).reshape(-1, 16)
    parts = Timed(iid((x, y), min(clients, 10_000)), timings)
    cpu, training, peaks = [], [], []

    def look(record):
        if len(record.participants) != cohort:
            raise RuntimeError(f"Not all {cohort} clients trained: {record}")
        if record.round in (1, rounds):
            cpu.append(sum(sum(process.cpu_times()[:2]) for process in processes()))
            training.append(sum(np.fromfile(file).sum() for file in timings.iterdir()))
            peaks.append(sum(map(peak_memory, processes())))

    strategies = {
        "Message": message.FedAvg(fraction_train=cohort / clients),
        "legacy": legacy.FedAvg(fraction_fit=cohort / clients),
    }
    result = fedet.simulate(
        folder / f"{model}.pte",
        Repeated(parts, clients) if lazy else parts,
        rounds=rounds,
        strategy=strategies[family],
        config=OPTIONS,
        on_round=look,
        progress=False,
        workers=workers,
    )
    trained = (rounds - 1) * cohort
    return {
        "seconds": statistics.mean(record.seconds for record in result.history[1:]) / cohort,
        "cpu": (cpu[-1] - cpu[0]) / trained,
        "training": (training[-1] - training[0]) / trained,
        "memory": peaks[-1],
    }


if __name__ == "__main__":
    os.environ["FEDET_RUNTIME"] = "lean"  # As in the workers, and no torch to pad the memory.
    with tempfile.TemporaryDirectory() as timings:
        print(json.dumps(measure(Path(sys.argv[1]), Path(timings), **json.loads(sys.argv[2]))))
