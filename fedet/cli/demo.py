"""`fedet demo`: a small CNN, trained across clients whose data differ."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch

_BATCH_SIZE = 32


class Dataset(enum.StrEnum):
    DIGITS = "digits"
    FASHION_MNIST = "fashion-mnist"


_CONFIGS = {
    Dataset.DIGITS: {"local-epochs": 3, "lr": 0.05, "momentum": 0.9},
    Dataset.FASHION_MNIST: {"local-epochs": 1, "lr": 0.02, "momentum": 0.9},
}


def demo(
    dataset: Annotated[Dataset, typer.Option(help="The data to train on.")] = Dataset.DIGITS,
    data_dir: Annotated[
        Path | None, typer.Option(help="A folder with Fashion-MNIST's four IDX files.")
    ] = None,
    clients: Annotated[int, typer.Option(min=1, help="The number of clients.")] = 10,
    rounds: Annotated[int, typer.Option(min=1, help="The number of rounds.")] = 15,
    alpha: Annotated[float, typer.Option(help="Lower makes the clients differ more.")] = 0.5,
    compression: Annotated[
        str | None, typer.Option(help="Shrink uploads: int8, topk or topk:FRACTION.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the split and the training.")] = 0,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Clients at a time; by default, one for each core.")
    ] = None,
    run_dir: Annotated[
        Path | None, typer.Option(help="A folder for the history, which `fedet report` reads.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the trained model.")
    ] = Path("fedet-demo"),
) -> None:
    """Train a small CNN across simulated clients, and save it."""
    import fedet

    export = fedet.export  # Where there is no torch, this says so before the import below fails.
    import safetensors.numpy
    import torch

    from fedet.data import digits, dirichlet, fashion_mnist
    from fedet.storage import write_atomic

    if data_dir is not None and dataset is Dataset.DIGITS:
        raise fedet.ConfigError("--data-dir is for Fashion-MNIST. Add --dataset fashion-mnist.")
    train, test = digits() if dataset is Dataset.DIGITS else fashion_mnist(data_dir)
    partitions = dirichlet(train, clients, alpha=alpha, seed=seed)
    sizes = [len(partition) for partition in partitions]
    typer.echo(f"{dataset}: {clients} clients with {min(sizes)} to {max(sizes)} examples each")

    typer.echo("Exporting the model to ExecuTorch and checking it against PyTorch ...")
    torch.manual_seed(seed)
    model = _small_cnn() if dataset is Dataset.DIGITS else _lenet()
    x, y = (torch.from_numpy(array[:_BATCH_SIZE]) for array in train)
    program = export(model, torch.nn.CrossEntropyLoss(), (x, y))

    result = fedet.simulate(
        program,
        partitions,
        rounds=rounds,
        config=_CONFIGS[dataset],
        test=test,
        compression=compression,
        seed=seed,
        run_dir=run_dir,
        workers=workers,
    )
    accuracy = result.history[-1].metrics["accuracy"]
    uploaded = sum(record.bytes_up for record in result.history)
    typer.echo(f"Accuracy on {len(test[1]):,} held-out examples: {accuracy:.2%}")
    typer.echo(f"Uploaded by the clients: {uploaded:,} bytes")

    weights, pte = output / f"{dataset}.safetensors", output / f"{dataset}.pte"
    program.save(pte)
    write_atomic(weights, safetensors.numpy.save(result.state_dict))
    typer.echo(f"Saved the trained model's weights to {weights}, and its program to {pte}")


def _small_cnn() -> "torch.nn.Module":
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def _lenet() -> "torch.nn.Module":
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
