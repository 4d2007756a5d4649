"""A hub: the folder with a fleet's settings, keys, database, runs and releases."""

import ipaddress
import re
from pathlib import Path

import filelock
from pydantic import Field

from fedet.errors import ConfigError
from fedet.fleet import keys
from fedet.node.records import Record, write_private
from fedet.storage import write_atomic

SETTINGS = "fleet.toml"
_HOST_NAME = re.compile(r"(?=.{1,253}$)(?!-)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


class Settings(Record):
    """Devices connect to `host` and `port`. The server binds `listen` and `port`."""

    host: str
    port: int = Field(ge=1, le=65535)
    listen: str

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Hub:
    """Commands and the server meet only here, so each works while the others do not run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        if not (self.folder / SETTINGS).exists():
            raise ConfigError(f"{folder} is no fleet's folder. Make one with `fedet fleet init`.")
        self.settings = Settings.read(self.folder / SETTINGS)
        self.authority, self.certificate = self.folder / "ca.crt", self.folder / "server.pem"
        self.database = self.folder / "link.db"

    @classmethod
    def create(cls, folder: Path, host: str, port: int, listen: str | None) -> "Hub":
        host = host.lower().removeprefix("[").removesuffix("]")
        try:
            is_local = ipaddress.ip_address(host).is_loopback
        except ValueError:
            if not _HOST_NAME.fullmatch(host):
                raise ConfigError(
                    f"--host is {host!r:.80}, but must be a DNS name in ASCII or an IP address, "
                    "with no https:// and no port."
                ) from None
            is_local = host == "localhost"
        if folder.is_file() or any(folder.glob("*")):
            raise ConfigError(f"{folder} exists and is not an empty folder. Name a new one.")
        key, certificate = keys.new_authority()
        write_private(folder / "ca.key", key)
        folder.chmod(0o700)
        write_atomic(folder / "ca.crt", certificate)
        listen = listen or (host if is_local else "::" if ":" in host else "0.0.0.0")
        Settings(host=host, port=port, listen=listen).write(folder / SETTINGS)
        (hub := cls(folder)).renew_certificate()
        return hub

    def renew_certificate(self) -> None:
        try:
            authority = (self.folder / "ca.key").read_bytes(), self.authority.read_bytes()
            write_private(self.certificate, keys.new_certificate(*authority, self.settings.host))
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot sign with ca.key and ca.crt in {self.folder} ({error}). Restore them."
            ) from error

    def lock(self, name: str) -> filelock.BaseFileLock:
        """It ends with its block, or with the process."""
        return filelock.FileLock(self.folder / f"{name}.lock")

    def is_served(self) -> bool:
        try:
            with self.lock("probe"), self.lock("serve").acquire(blocking=False):
                return False
        except filelock.Timeout:
            return True
