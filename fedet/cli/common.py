"""The arguments and the style of table that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from click.core import ParameterSource
from rich.table import Table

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


def table(*headers: str) -> Table:
    result = Table(*headers, box=None, pad_edge=False)
    result.columns[0].overflow = "fold"
    return result
