"""The simulated time in which FedBuff and FedAvg reach an accuracy, with clients of unlike speed.

    python simulations/fedbuff.py

Both keep 30 of 100 clients at work on Fashion-MNIST. docs/algorithms.md has the result.
"""

import argparse

import numpy as np
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn

import fedet
from fedet.algorithms import FedBuff
from fedet.data import dirichlet, fashion_mnist

CLIENTS, CONCURRENCY, BUFFER = 100, 30, 10


def compare(seed: int, rounds: int, examples: int) -> str:
    """A row of the table: FedAvg's best accuracy in `rounds`, and when each strategy has it."""
    train, test = fashion_mnist()
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    program = fedet.export(model, nn.CrossEntropyLoss(), (train[0][:32], train[1][:32]))
    parts = dirichlet((train[0][:examples], train[1][:examples]), CLIENTS, alpha=0.5, seed=seed)
    speeds = np.random.default_rng(seed).lognormal(np.log(100), 1.0, CLIENTS)

    def run(strategy, rounds, target=2.0):
        history = fedet.simulate(
            program,
            parts,
            rounds=rounds,
            strategy=strategy,
            config={"lr": 0.05},
            test=test,
            speeds=speeds,
            seed=seed,
            on_round=lambda record: record.metrics["accuracy"] >= target,
            progress=False,
            workers=0,
        ).history
        best = max(history, key=lambda record: record.metrics["accuracy"])
        seconds = sum(record.simulated_seconds for record in history[: best.round])
        return best.metrics["accuracy"], seconds

    target, waited = run(FedAvg(fraction_train=CONCURRENCY / CLIENTS), rounds)
    reached, taken = run(FedBuff(buffer=BUFFER, concurrency=CONCURRENCY), 30 * rounds, target)
    ratio = f"{taken / waited:.2f}" if reached >= target else f"only {reached:.1%}"
    return f"| {seed} | {target:.1%} | {waited:.0f} | {taken:.0f} | {ratio} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=30, help="FedAvg's")
    parser.add_argument("--examples", type=int, default=60_000)
    options = parser.parse_args()
    print("| Seed | Accuracy | FedAvg, s | FedBuff, s | Ratio |\n|---|---|---|---|---|")
    for seed in range(options.seeds):
        print(compare(seed, options.rounds, options.examples), flush=True)
