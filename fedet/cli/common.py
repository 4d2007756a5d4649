"""The arguments and the style of table that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

ProgramPath = Annotated[Path, typer.Argument(help="A .pte file.")]
DataPath = Annotated[Path | None, typer.Option(help="A stock program's .ptd file.")]
Method = Annotated[str | None, typer.Option(help="The training method, if there are several.")]


def table(*headers: str) -> Table:
    result = Table(*headers, box=None, pad_edge=False)
    result.columns[0].overflow = "fold"
    return result
