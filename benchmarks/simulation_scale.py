"""One run of LeNet on Fashion-MNIST over many small clients, measured from the inside.

`benchmarks.simulation` runs this module in a fresh process, and reads the JSON that it prints.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from flwr.serverapp.strategy import FedAvg

import fedet
from fedet.data import iid

COHORT = 100
OPTIONS = {"lr": 0.02, "momentum": 0.9}


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def peak_memory(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def training_alone(trainer, partition):
    """The seconds that `Trainer.fit` takes for one client, with no federation around it."""
    started = time.thread_time()
    trainer.fit(partition, **OPTIONS)
    return time.thread_time() - started


def measure(folder, clients, rounds, workers, cores):
    """Seconds are for each client trained, after the first round."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    program = fedet.load(folder / "fashion-mnist.pte")
    partitions = iid(tuple(np.load(folder / f"train-{axis}.npy") for axis in "xy"), clients)
    trainer, cpu, peaks, alone = fedet.Trainer(program, threads=1), [], [], []

    def look(record):
        if len(record.participants) != COHORT:
            raise RuntimeError(f"Not all {COHORT} clients trained: {record}")
        if record.round > 1:  # Between the rounds, so that the machine's drift reaches both.
            alone.extend(training_alone(trainer, partitions[i]) for i in record.participants[:20])
        if record.round in (1, rounds):
            cpu.append(sum(sum(process.cpu_times()[:2]) for process in family()))
            peaks.append(sum(map(peak_memory, family())))

    result = fedet.simulate(
        program,
        partitions,
        rounds=rounds,
        strategy=FedAvg(fraction_train=COHORT / clients),
        config=OPTIONS,
        on_round=look,
        progress=False,
        workers=workers,
    )
    return {
        "seconds": statistics.mean(record.seconds for record in result.history[1:]) / COHORT,
        "cpu": (cpu[-1] - cpu[0] - sum(alone)) / (rounds - 1) / COHORT,
        "training": statistics.median(alone),
        "memory": peaks[-1],
    }


if __name__ == "__main__":
    os.environ["FEDET_RUNTIME"] = "lean"  # As in the workers, and no torch to pad the memory.
    print(json.dumps(measure(Path(sys.argv[1]), *map(int, sys.argv[2:]))))
