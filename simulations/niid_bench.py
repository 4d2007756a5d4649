"""Flower's niid_bench baseline on Fashion-MNIST, after Li et al. (2022).

    python simulations/niid_bench.py fedavg-iid
    python simulations/niid_bench.py fedavg-dirichlet
    python simulations/niid_bench.py fedprox-dirichlet
    python simulations/niid_bench.py scaffold-dirichlet
    python simulations/niid_bench.py fednova-dirichlet
    python simulations/niid_bench.py results --plot curves.png

Each run carries on where it was stopped. docs/performance.md has the setting and the results.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp.strategy import FedAvg, FedProx

import fedet
from fedet.algorithms import FedNova, Scaffold
from fedet.data import dirichlet, fashion_mnist, iid

CLIENTS = 10
BATCH_SIZE = 64
CONFIG = {"lr": 0.01, "momentum": 0.9, "weight-decay": 1e-5}


@dataclass(frozen=True)
class Experiment:
    title: str
    published: float
    deviation: float | None = None
    alpha: float | None = None
    mu: float | None = None
    algorithm: fedet.Algorithm | None = None

    @property
    def reference(self) -> str:
        return f"{self.published}" + (f" ± {self.deviation}" if self.deviation else "")


EXPERIMENTS = {
    "fedavg-iid": Experiment("FedAvg, IID", 89.23, 0.45),
    "fedavg-dirichlet": Experiment("FedAvg, Dirichlet 0.5", 88.09, 0.29, alpha=0.5),
    "fedprox-dirichlet": Experiment("FedProx, Dirichlet 0.5", 88.15, 0.42, alpha=0.5, mu=0.01),
    "scaffold-dirichlet": Experiment(
        "SCAFFOLD, Dirichlet 0.5", 88.4, alpha=0.5, algorithm=Scaffold()
    ),
    "fednova-dirichlet": Experiment("FedNova, Dirichlet 0.5", 88.1, alpha=0.5, algorithm=FedNova()),
}


def lenet(train, seed: int) -> fedet.Program:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    batch = tuple(torch.from_numpy(array[:BATCH_SIZE]) for array in train)
    return fedet.export(model, nn.CrossEntropyLoss(), batch)


def accuracy(record: fedet.RoundRecord) -> float:
    return 100 * record.metrics["accuracy"]


def require_same_epochs(folder: Path, epochs: int) -> None:
    """A short trial must not become the first rounds of the full run."""
    if (folder / "history.jsonl").exists() and (saved := fedet.load_run(folder)).history:
        before = saved.settings["config"]["local-epochs"]
        if before != epochs:
            raise fedet.ConfigError(
                f"{folder} holds a run with --epochs {before}, not {epochs}. Use the same, or "
                "name another folder with --runs."
            )


def run(experiment: Experiment, folder: Path, options: argparse.Namespace) -> None:
    require_same_epochs(folder, options.epochs)
    train, test = fashion_mnist(options.data_dir)
    seed = options.seed
    if experiment.alpha is None:
        partitions = iid(train, CLIENTS, seed=seed)
    else:
        partitions = dirichlet(
            train, CLIENTS, alpha=experiment.alpha, min_size=10, balanced=True, seed=seed
        )
    # Kept with the run, so that it can be resumed even after an upgrade changes the compiler.
    program = folder / "lenet.pte"
    if not program.exists():
        lenet(train, seed).save(program)
    result = fedet.simulate(
        program,
        partitions,
        rounds=options.rounds,
        strategy=FedAvg() if experiment.mu is None else FedProx(proximal_mu=experiment.mu),
        algorithm=experiment.algorithm,
        config={"local-epochs": options.epochs, **CONFIG},
        test=test,
        seed=seed,
        run_dir=folder,
        resume=True,
        workers=options.workers,
    )
    best = max(result.history, key=accuracy)
    print(
        f"{experiment.title}: best accuracy {accuracy(best):.2f}% in round {best.round}; "
        f"published {experiment.reference}"
    )


def results(options: argparse.Namespace) -> None:
    """Print a Markdown table of the runs as far as they have come, and plot them."""
    histories = {
        experiment: history
        for name, experiment in EXPERIMENTS.items()
        if (options.runs / name / "history.jsonl").exists()
        and (history := fedet.load_run(options.runs / name).history)
    }
    if not histories:
        sys.exit(f"error: no run in {options.runs} has finished a round. Start one, or see --runs.")
    print("| Experiment | Published, % | fedet, % | Difference | Best round | Rounds run |")
    print("|---|---|---|---|---|---|")
    for experiment, history in histories.items():
        best = max(history, key=accuracy)
        print(
            f"| {experiment.title} | {experiment.reference} "
            f"| {accuracy(best):.2f} | {accuracy(best) - experiment.published:+.2f} "
            f"| {best.round} | {len(history)} |"
        )
    if options.plot is not None:
        plot(histories, options.plot)


def plot(histories: dict[Experiment, tuple[fedet.RoundRecord, ...]], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("error: --plot needs matplotlib: pip install '.[report]'.")

    figure = Figure(figsize=(1 + 2.6 * len(histories), 3.2), layout="constrained")
    (panels,) = figure.subplots(1, len(histories), sharex=True, sharey=True, squeeze=False)
    for axes, (experiment, history) in zip(panels, histories.items(), strict=True):
        published, deviation = experiment.published, experiment.deviation or 0.05
        band = {"color": "#d55e00", "alpha": 0.25, "linewidth": 0}
        axes.axhspan(published - deviation, published + deviation, label="Published best", **band)
        scores = [accuracy(record) for record in history]
        axes.plot(range(1, len(scores) + 1), scores, color="#0072b2", label="fedet")
        best = max(history, key=accuracy)
        axes.plot(best.round, accuracy(best), "o", color="#0072b2", label="fedet's best")
        axes.set(title=experiment.title, xlabel="Round")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    # The first rounds would squeeze the part that matters.
    lowest_best = min(max(map(accuracy, history)) for history in histories.values())
    panels[0].set(ylabel="Test accuracy, %", ylim=(lowest_best - 6, 91))
    panels[0].legend(loc="lower right", frameon=False)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {path}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", choices=[*EXPERIMENTS, "results"])
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for all runs")
    parser.add_argument("--data-dir", type=Path, help="a folder with Fashion-MNIST's IDX files")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    parser.add_argument("--plot", type=Path, help="for results: the image to write")
    options = parser.parse_args()
    try:
        if options.experiment == "results":
            results(options)
        else:
            run(EXPERIMENTS[options.experiment], options.runs / options.experiment, options)
    except fedet.FedetError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command carries on after the last finished round.")


if __name__ == "__main__":
    main()
