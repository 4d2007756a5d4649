"""``fedet new``."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def new(
    name: Annotated[
        Path, typer.Argument(metavar="NAME", help="A new or empty folder, which names the app.")
    ],
) -> None:
    """Write a small app that works: a model, a simulation, a Flower app and a test."""
    from fedet.starter import write_app

    for path in write_app(name):
        print(f"Wrote {name / path}")
    print("\nIts README.md has all the commands. To start:\n")
    print(f"  cd {shlex.quote(str(name.absolute()))}\n  python simulate.py")
