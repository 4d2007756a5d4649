"""Client-level DP on Fashion-MNIST at ε = 2, with a secret sample and with limits on participation.

    python simulations/client_dp.py

docs/privacy.md has the results. No seed repeats a private run.
"""

import argparse
import statistics

import fedet
from fedet.data import fashion_mnist, iid

CLIENTS, PER_ROUND, ROUNDS = 6000, 100, 120
LIMITS = {"clients_per_round": PER_ROUND, "max_participations": 2, "min_separation": 60}
MODES = {
    "poisson": {"clients": CLIENTS, "sample_rate": PER_ROUND / CLIENTS, "clipping_norm": 0.25},
    "independent": LIMITS | {"correlated_noise": False, "clipping_norm": 0.125},
    "correlated": LIMITS | {"correlated_noise": True, "clipping_norm": 0.25},
}
"""Each norm is the best power of two for its mode, by test accuracy. ε does not cover that."""


def linear(batch) -> fedet.Program:
    import torch
    from torch import nn

    torch.manual_seed(0)
    standardize = nn.LayerNorm(28 * 28, elementwise_affine=False)
    model = nn.Sequential(nn.Flatten(), standardize, nn.Linear(28 * 28, 10))
    return fedet.export(model, nn.CrossEntropyLoss(), tuple(map(torch.from_numpy, batch)))


def accuracy(program, parts, test, mode: str, seed: int) -> float:
    """A client takes one step on its ten images, which is nearly always longer than the norm."""
    strategy = fedet.central_dp(target_epsilon=2.0, rounds=ROUNDS, **MODES[mode])
    result = fedet.simulate(
        program,
        parts,
        rounds=ROUNDS,
        strategy=strategy,
        config={"lr": strategy.clipping_norm},
        test=test,
        evaluate_every=ROUNDS,
        seed=seed,
        workers=0,
        progress=False,
    )
    return result.history[-1].metrics["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    train, test = fashion_mnist()
    program = linear([array[: len(train[1]) // CLIENTS] for array in train])
    parts = iid(train, CLIENTS, seed=0)
    for mode in options.modes:
        runs = [accuracy(program, parts, test, mode, seed) for seed in range(options.runs)]
        spread = f"{min(runs):.2%} to {max(runs):.2%}"
        print(f"{mode}: {statistics.mean(runs):.2%} ({spread})", flush=True)


if __name__ == "__main__":
    main()
