"""``fedet doctor``."""

from pathlib import Path
from typing import Annotated

import typer

from fedet.cli.common import DataPath, Method
from fedet.errors import ConfigError


def doctor(
    path: Annotated[Path | None, typer.Argument(help="A .pte file.")] = None,
    examples: Annotated[
        Path | None, typer.Argument(help="An .npz file, or a folder with x.npy and y.npy.")
    ] = None,
    device: Annotated[Path | None, typer.Option(help="The device's folder.")] = None,
    data: DataPath = None,
    method: Method = None,
) -> None:
    """Tell whether this machine can train a program on its data, and what to fix if not."""
    from fedet.device.doctor import Doctor
    from fedet.runtime import bindings

    if data is not None and (data.is_dir() or data.suffix in (".npy", ".npz")):
        raise ConfigError(
            f"--data names a stock program's .ptd file. For examples, run: fedet doctor "
            f"{path or 'PROGRAM'} {data}"
        )
    bindings.prefer_lean()  # As `fedet node` does.
    problems = 0
    for finding in Doctor(path, examples, device, ptd=data, method=method).findings():
        problems += finding.status == "FAIL"
        # Line by line, so that a crash in native code shows how far things got.
        print(f"{finding.status:<5} {finding.check:<9} {finding.text}", flush=True)
    print(f"\n{problems} problem(s) to fix." if problems else "\nNo problems.")
    if examples is None:
        print("Training was not tried. For that, run: fedet doctor PROGRAM EXAMPLES")
    raise typer.Exit(1 if problems else 0)
