"""``fedet profile``."""

from collections import defaultdict
from typing import Annotated

import typer

import fedet
from fedet.cli.common import DataPath, Method, ProgramPath, print_table


def profile(
    path: ProgramPath,
    steps: Annotated[int, typer.Option(help="Steps to time.")] = 20,
    batch_size: Annotated[int | None, typer.Option(help="Up to the exported size.")] = None,
    threads: Annotated[int | None, typer.Option(help="The default is one a core.")] = None,
    top: Annotated[int, typer.Option(min=1, help="Rows in each table.")] = 10,
    data: DataPath = None,
    method: Method = None,
) -> None:
    """Time a training step on this device, and show where the time goes."""
    from fedet.runtime.profile import profile as measure

    program = fedet.load(path, data=data)
    result = measure(program, steps=steps, rows=batch_size, threads=threads, method=method)
    print(f"A step takes {result.seconds * 1e3:.2f} ms on {result.threads} thread(s).")
    for position, title in enumerate(("Layer", "Operator")):
        shares: dict[str, float] = defaultdict(float)
        for label, share in result.shares.items():
            shares[label[position]] += share
        largest = sorted(shares.items(), key=lambda item: -item[1])[:top]
        rows = ((name, f"{s * result.seconds * 1e3:.3f}", f"{s:.1%}") for name, s in largest)
        print_table((title, "ms", "Share"), rows)
