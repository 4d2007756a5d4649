"""Invites, and the flags that a node keeps in its device's folder."""

import contextlib
import os
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedet.errors import ConfigError
from fedet.node.records import Record, write_private
from fedet.storage import write_atomic

FLAGS, KEY, AUTHORITY = "node.toml", "node.key", "ca.crt"
_PATHS = ("root_certificates", "auth_supernode_private_key", "train", "test")


class Invite(Record):
    """All that a device needs to join. It has no `key` if the device made its own."""

    name: str
    address: str
    ca: str
    key: str | None = None


class Node(Record):
    """A relative path among the flags starts in the device's folder, which may then be moved."""

    flags: dict[str, str | bool | int | float | list[str]]


def new_key() -> str:
    """As `ssh-keygen -t ecdsa` makes it."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode()


def make_key(folder: Path) -> bytes:
    """Give a device a key of its own, unless it has one."""
    if not (folder / KEY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_private(folder / KEY, new_key().encode())
    return (folder / KEY).read_bytes()


def accept(path: Path, folder: Path, has_key: bool) -> dict[str, Any]:
    """Unpack an invite in a device's folder. Returns the flags that connect with it."""
    invite = Invite.read(path)
    if not (invite.key or has_key or (folder / KEY).exists()):
        raise ConfigError(
            f"{path} is for a key that was made on the device, and {folder} has none. Name that "
            "key with --auth-supernode-private-key."
        )
    write_atomic(folder / AUTHORITY, invite.ca.encode())
    flags = {"superlink": invite.address, "root_certificates": folder / AUTHORITY}
    if invite.key:
        write_private(folder / KEY, invite.key.encode())
        with contextlib.suppress(PermissionError):  # Root may be joining for the folder's owner.
            os.chown(folder / KEY, folder.stat().st_uid, -1)
    elif has_key:
        return flags
    return flags | {"auth_supernode_private_key": folder / KEY}


def saved_flags(folder: Path) -> dict[str, Any]:
    """By the names of the command's parameters."""
    if not (folder / FLAGS).exists():
        return {}
    flags = {key.replace("-", "_"): value for key, value in Node.read(folder / FLAGS).flags.items()}
    return flags | {key: folder / str(flags[key]) for key in _PATHS if key in flags}


def save_flags(folder: Path, flags: dict[str, Any]) -> None:
    def stored(key: str, value: Any) -> Any:
        if key not in _PATHS:
            return value
        path, home = Path(value).expanduser().absolute(), folder.absolute()
        return str(path.relative_to(home) if path.is_relative_to(home) else path)

    values = {key.replace("_", "-"): stored(key, value) for key, value in flags.items()}
    Node(flags=values).write(folder / FLAGS)
    (folder / FLAGS).chmod(0o644)  # Root may have written it for another user.
