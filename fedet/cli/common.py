"""The arguments and the tables that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from click.core import ParameterSource

ProgramPath = Annotated[Path, typer.Argument(help="A .pte file.")]
DataPath = Annotated[Path | None, typer.Option(help="A stock program's .ptd file.")]
Method = Annotated[str | None, typer.Option(help="The training method, if there are several.")]


def given(context: typer.Context, *, or_saved: bool = False) -> dict[str, Any]:
    """The parameters that were typed."""
    saved = context.default_map or {} if or_saved else {}
    return {
        name: value
        for name, value in context.params.items()
        if name in saved or context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


def inert(text: str, keep: str = "\n") -> str:
    """Text from a device, a server or a file must not steer the terminal."""
    return "".join(
        mark if mark.isprintable() or mark in keep else ascii(mark)[1:-1] for mark in text
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a blank line and aligned columns, or nothing if there are no rows."""
    if rows := [["-" if cell is None else inert(str(cell), "") for cell in row] for row in rows]:
        lines: list[Any] = [header, *rows] if header else rows
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print()
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
