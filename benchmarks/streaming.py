"""The server's peak memory in a round of 20 clients and in one of 200, in copies of the model.

Each run is a fresh process, and the clients train in workers, which are not counted.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from benchmarks import memory

WIDTH = 1000
COPY = 4 * WIDTH * WIDTH
SIZES = (20, 200)
MOST = 10


class Upload(fedet.Algorithm):
    """Sends a second model, and keeps nothing on the client."""

    def start(self, server):
        server.expect["change"] = server.weights

    def train(self, client):
        client.fit()
        client.send["change"] = client.weights - client.start


def private(clients, **options):
    return fedet.central_dp(clients=clients, noise_multiplier=0.1, clipping_norm=1.0, **options)


CASES = {
    "FedAvg": lambda n: {},
    "legacy FedProx": lambda n: {"strategy": legacy.FedProx(proximal_mu=0.1)},
    "FedAdam": lambda n: {"strategy": message.FedAdam()},
    "int8": lambda n: {"compression": "int8"},
    "uploads": lambda n: {"algorithm": Upload()},
    "central DP": lambda n: {"strategy": private(n)},
    "SecAgg+": lambda n: {"secagg": fedet.SecAgg(shares=3, threshold=2)},
    "FedMedian": lambda n: {"strategy": message.FedMedian()},
}
HOLDS_ALL = ("FedMedian",)


def examples(seed):
    x = np.random.default_rng(seed).normal(size=(4, WIDTH)).astype(np.float32)
    return x, x[:, :10].argmax(axis=1)


def export(path):
    from torch import nn

    fedet.export(nn.Linear(WIDTH, WIDTH), nn.CrossEntropyLoss(), examples(0)).save(path)


def measure(path, case, clients, engine):
    program, parts = fedet.load(path), list(map(examples, range(clients)))
    fedet.simulate(program, parts[:1], rounds=1, workers=0, progress=False)  # Loads the runtime.
    options, peak = CASES[case](clients), memory.watch_peak()
    result = fedet.simulate(
        program, parts, rounds=1, engine=engine, workers=2, progress=False, **options
    )
    if len(result.history[0].participants) != clients:
        raise RuntimeError(f"Not all clients trained: {result.history[0]}")
    return peak() / COPY


def in_fresh_process(*arguments):
    code = f"from benchmarks.streaming import measure; print(measure{arguments!r})"
    return float(subprocess.check_output([sys.executable, "-c", code], timeout=900).split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["local", "ray"], default="local")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args, too_large = parser.parse_args(), []
    print(f"| Run | {SIZES[0]} clients | {SIZES[1]} clients | More |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        export(path := str(Path(folder, "model.pte")))
        for case in args.cases:
            few, many = (in_fresh_process(path, case, size, args.engine) for size in SIZES)
            print(f"| {case} | {few:.1f} | {many:.1f} | {many - few:.1f} |", flush=True)
            if many - few > MOST and case not in HOLDS_ALL:
                too_large.append(case)
    if too_large:
        sys.exit(f"More than {MOST} further copies: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
