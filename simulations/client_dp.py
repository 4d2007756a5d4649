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
    "poisson": {"clients": CLIENTS, "sample_rate": PER_ROUND / CLIENTS},
    "independent": LIMITS | {"correlated_noise": False},
    "correlated": LIMITS | {"correlated_noise": True},
}


def linear(batch) -> fedet.Program:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    return fedet.export(model, nn.CrossEntropyLoss(), tuple(map(torch.from_numpy, batch)))


def accuracy(program, parts, test, mode: str, norm: float, seed: int) -> float:
    """A client takes one step on its ten images, which is nearly always longer than the norm."""
    strategy = fedet.central_dp(
        clipping_norm=norm, target_epsilon=2.0, rounds=ROUNDS, **MODES[mode]
    )
    result = fedet.simulate(
        program,
        parts,
        rounds=ROUNDS,
        strategy=strategy,
        config={"lr": norm},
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
    parser.add_argument("--norms", nargs="+", type=float, default=[1.0], help="clipping norms")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    train, test = fashion_mnist()
    program = linear([array[: len(train[1]) // CLIENTS] for array in train])
    parts = iid(train, CLIENTS, seed=0)
    for mode in options.modes:
        for norm in options.norms:
            runs = [accuracy(program, parts, test, mode, norm, s) for s in range(options.runs)]
            spread = f"{min(runs):.2%} to {max(runs):.2%}"
            print(f"{mode}, norm {norm:g}: {statistics.mean(runs):.2%} ({spread})", flush=True)


if __name__ == "__main__":
    main()
