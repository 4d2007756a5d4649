"""``fedet install``."""

from pathlib import Path
from typing import Annotated

import typer

import fedet
from fedet.cli.common import DataPath, ProgramPath


def install(
    path: ProgramPath,
    device: Annotated[Path, typer.Option(help="The device's folder.")],
    data: DataPath = None,
) -> None:
    """Put a program on a device for good, so that no server has to send it."""
    from fedet.device.limits import load_within

    target = fedet.Device(device)
    program = target.install(load_within(target.limits, path, data))
    print(f"Installed {program.digest} in {target.folder}.")
