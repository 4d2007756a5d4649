"""The environment of a device, built by the documented command."""

import os
import subprocess
import sys
from pathlib import Path

INSTALL = Path(__file__).parents[1] / "deploy" / "install.sh"


def device_env(tmp_path_factory):
    """One for the whole session. Set FEDET_DEVICE_ENV to use one that exists."""
    if given := os.environ.get("FEDET_DEVICE_ENV"):
        return Path(given)
    folder = tmp_path_factory.getbasetemp() / "device env"
    if not (folder / "bin" / "fedet").exists():
        environment = os.environ | {"PYTHON": sys.executable}
        done = subprocess.run(
            [INSTALL, folder], env=environment, capture_output=True, text=True, timeout=1800
        )
        assert done.returncode == 0, done.stdout + done.stderr
    return folder
