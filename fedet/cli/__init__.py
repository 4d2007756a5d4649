"""The ``fedet`` command."""

import sys
import warnings
from typing import Annotated, Any

import typer

from fedet import FedetError, FedetWarning, __version__
from fedet.cli.demo import demo
from fedet.cli.device import device_app
from fedet.cli.doctor import doctor
from fedet.cli.export import export
from fedet.cli.fleet import fleet_app
from fedet.cli.inspect import inspect
from fedet.cli.install import install
from fedet.cli.new import new
from fedet.cli.node import node
from fedet.cli.profile import profile
from fedet.cli.report import report

__all__ = ["main"]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (demo, doctor, export, inspect, install, new, node, profile, report):
    app.command()(command)
app.add_typer(device_app, name="device")
app.add_typer(fleet_app, name="fleet")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Federated learning with Flower on ExecuTorch."""


def _format_warning(message: Any, *details: Any, usual: Any = warnings.formatwarning) -> str:
    """The user of a command has no use for the line of code that warned."""
    return (
        f"warning: {message}\n" if isinstance(message, FedetWarning) else usual(message, *details)
    )


def main() -> None:
    warnings.formatwarning = _format_warning  # type: ignore[assignment]
    try:
        app()
    except FedetError as error:
        sys.exit(f"error: {error}")
