"""`fedet report`: one HTML page that compares saved runs."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fedet.errors import ConfigError, FedetError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The run_dir of each run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    score: Annotated[
        str | None,
        typer.Option(help="The score to compare by: loss, accuracy, max:NAME or min:NAME."),
    ] = None,
    target: Annotated[
        float | None, typer.Option(help="Count the rounds, bytes and time up to this score.")
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Do not group runs that differ only in seed.")
    ] = False,
) -> None:
    """Compare runs on one self-contained HTML page, even while they go on."""
    from fedet.server.run_dir.saved import load_history
    from fedet.storage import write_atomic

    try:
        from fedet.report import render
    except ImportError as error:
        raise FedetError(f"A report needs {error.name}: pip install 'fedet[report]'.") from error
    if output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--output is {output}, but must end in .html.")
    named = {name: load_history(path) for name, path in _named(runs).items()}
    page = render(named, score=score, target=target, separate=separate)
    write_atomic(output, page.encode(errors="replace"))
    typer.echo(f"Wrote {output}")


def _named(paths: list[Path]) -> dict[str, Path]:
    """Each run under the part of its path that tells it from the others."""
    from fedet.server.run_dir.history import FILE_NAME

    whole = [Path(os.path.normpath(path.absolute())) for path in paths]
    places = [path.parent if path.name == FILE_NAME else path for path in whole]
    shared = os.path.commonpath([place.parent for place in places])
    return {os.path.relpath(p, shared): path for p, path in zip(places, paths, strict=True)}
