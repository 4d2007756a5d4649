"""The systemd units of a node and of a fleet's server."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fedet.errors import ConfigError
from fedet.storage import write_atomic

SYSTEM_UNITS = Path("/etc/systemd/system")
_UNIT = """[Unit]
Description={name}
Wants=network-online.target
# A board with no clock cannot check a certificate until it has the time.
After=network-online.target time-sync.target
StartLimitIntervalSec=0

[Install]
WantedBy={target}

[Service]
ExecStart={command}
WorkingDirectory={here}
Environment=OPENBLAS_NUM_THREADS=1 FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
Restart=always
RestartSec=15
UMask=0027
NoNewPrivileges=true
"""
# Training yields to the device's real work, and is the first to go when memory runs out.
_YIELDING = "Nice=10\nIOSchedulingClass=idle\nOOMScoreAdjust=500\nMemoryMax=80%\n"
_SANDBOX = """User={user}
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={folder}
ReadOnlyPaths={fixed}
PrivateTmp=true
PrivateDevices=true
CapabilityBoundingSet={capabilities}
AmbientCapabilities={capabilities}
ProtectKernelTunables=true
ProtectKernelModules=true
ProtectControlGroups=true
RestrictNamespaces=true
RestrictSUIDSGID=true
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
"""


def install(arguments: Sequence[str], folder: Path, fixed: Sequence[str]) -> str:
    """Write the unit that runs `fedet ARGUMENTS`, and return what to tell the user.

    Root gets a system unit, which runs as the owner of `folder` and may write only there, but not
    to the files `fixed`. Anyone else gets a unit of their own, which systemd cannot so confine.
    """
    folder, is_root = folder.absolute(), os.geteuid() == 0
    name, is_node = f"fedet-{arguments[0]}", arguments[0] == "node"
    words = [sys.executable, "-Pm", "fedet", *arguments]
    if not "".join([*words, str(Path.cwd())]).isprintable():
        raise ConfigError(f"A unit cannot hold the control characters in {words} or this folder.")
    text = _UNIT.format(
        name=name,
        target="multi-user.target" if is_root else "default.target",
        command=" ".join(_quoted(word).replace("$", "$$") for word in words),
        here="-" + str(Path.cwd()).replace("%", "%%"),
    )
    if is_root:
        paths = " ".join(_quoted(f"-{folder / file}") for file in fixed)
        text += _SANDBOX.format(
            user=folder.stat().st_uid,
            folder=_quoted(str(folder)),
            fixed=paths,
            capabilities="" if is_node else "CAP_NET_BIND_SERVICE",
        )
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    path = Path(SYSTEM_UNITS if is_root else Path(config, "systemd/user"), f"{name}.service")
    write_atomic(path, (text + _YIELDING * is_node).encode())
    control = "systemctl" if is_root else "systemctl --user"
    steps = [f"{control} daemon-reload", f"{control} enable --now {name}"]
    steps += [] if is_root else ["loginctl enable-linger"]
    return "\n  ".join([f"Wrote {path}. To start it now and at each boot:", *steps])


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
