"""The small TOML and JSON files of a fleet and its devices. docs/formats.md lists them."""

import json
import os
import tomllib
from pathlib import Path
from typing import Self

import tomli_w
from pydantic import BaseModel, ValidationError

from fedet.errors import ConfigError
from fedet.storage import write_atomic

_VERSION = 1
_LARGEST = 64 * 2**20


class Record(BaseModel, extra="forbid"):
    """A file with a version. It is JSON if its name says so, and otherwise TOML."""

    version: int = _VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                text = file.read(_LARGEST).decode("utf-8-sig")
            values = dict(json.loads(text) if path.suffix == ".json" else tomllib.loads(text))
            if values.get("version", _VERSION) > _VERSION:
                raise ConfigError(f"A newer fedet wrote {path}. Upgrade fedet.")
            return cls.model_validate(values)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
        except ValidationError as error:  # Its own text would quote the file, which may be a key.
            cause = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        except (TypeError, ValueError) as error:
            cause = str(error)
        raise ConfigError(f"{path} is no valid {cls.__name__.lower()} file ({cause:.300}).")

    @classmethod
    def read_or_new(cls, path: Path) -> Self:
        return cls.read(path) if path.exists() else cls()

    def write(self, path: Path) -> None:
        if path.suffix == ".json":
            text = json.dumps(self.model_dump(), default=str)
        else:
            text = tomli_w.dumps(self.model_dump(exclude_none=True), multiline_strings=True)
        write_private(path, text.encode())


def write_private(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read, at any moment."""
    mask = os.umask(0o077)
    try:
        write_atomic(path, data)
    finally:
        os.umask(mask)
