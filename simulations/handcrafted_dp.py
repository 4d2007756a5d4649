"""DP-SGD on Fashion-MNIST, after Tramèr and Boneh's end-to-end CNN (2021).

    python simulations/handcrafted_dp.py central
    python simulations/handcrafted_dp.py federated

docs/privacy.md has the results. No seed repeats a private run.
"""

import argparse
import sys

import fedet
from fedet.data import fashion_mnist, iid

EPOCHS, BATCH, ROWS = 40, 2048, 64
"""A step's expected examples, of which the program takes about `ROWS` at a time."""
PRIVATE = fedet.RecordDP(clipping_norm=0.1, noise_multiplier=2.15)
LR, MOMENTUM = 4.0, 0.9
CLIENTS = 10


def tanh_cnn(train, seed: int) -> fedet.Program:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )
    batch = tuple(torch.from_numpy(array[:ROWS]) for array in train)
    return fedet.export(model, nn.CrossEntropyLoss(), batch, per_example=True)


def central(program, train, test, options) -> tuple[float, float]:
    """The paper's epoch is 29 whole batches."""
    trainer, steps = fedet.Trainer(program, threads=1), options.epochs * (len(train[1]) // BATCH)

    def report(gradients, step):
        if step.number % 100 == 0:
            print(f"step {step.number} of {step.total}", file=sys.stderr)
        return gradients

    settings = {"steps": steps, "accumulate": BATCH // ROWS, "lr": LR, "momentum": MOMENTUM}
    fit = trainer.fit(train, record_dp=PRIVATE, transform=report, **settings)
    return trainer.evaluate(test).metrics["accuracy"], fit.epsilon


def federated(program, train, test, options) -> tuple[float, float]:
    """A round is one local epoch. Each client adds its own noise, so the rate has to be lower."""
    private = fedet.RecordDP(clipping_norm=0.1, target_epsilon=3.0, rounds=options.epochs)
    result = fedet.simulate(
        program,
        iid(train, CLIENTS, seed=options.seed),
        rounds=options.epochs,
        config={"accumulate": 3, "lr": LR / 4, "momentum": MOMENTUM},
        record_dp=private,
        test=test,
        workers=1,
    )
    last = result.history[-1]
    return last.metrics["accuracy"], max(last.client_epsilons.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("setting", choices=["central", "federated"])
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the split")
    options = parser.parse_args()
    train, test = fashion_mnist()
    run = central if options.setting == "central" else federated
    accuracy, epsilon = run(tanh_cnn(train, options.seed), train, test, options)
    print(f"{options.setting}: {accuracy:.2%} at ε = {epsilon:.2f}, δ = {PRIVATE.delta:g}")


if __name__ == "__main__":
    main()
