"""What a device's owner allows, and the file in which they say so."""

import contextlib
import dataclasses
import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import psutil
from pydantic import AfterValidator, Field, PlainValidator, TypeAdapter, ValidationError

from fedet.checks import is_digest, whole
from fedet.errors import ConfigError, DeclinedError
from fedet.program import Program, load
from fedet.program.file import weights_beside

_VERSION = 1
_LARGEST_FILE = 2**18
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def _size(value: Any) -> int:
    # pydantic's ByteSize would read "1,5 GB" as one byte.
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or (size := float(match[1]) * _UNITS.get(match[2] or "b", 0)) < 1:
        raise ValueError('must be a number of bytes or a size such as "64 MB" or "1.5 GiB"')
    return round(size)


def _percent(value: float) -> float:
    if 0 < value < 1:
        raise ValueError("is in percent, and this looks like a fraction. Use 1 to 100")
    return value


def _check(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value.strip())):
        raise ValueError("must be a function or a shell command")
    return value


def _digests(value: Any) -> frozenset[str]:
    items = value if isinstance(value, Collection) and not isinstance(value, str) else [value]
    digests = frozenset(str(item).strip().lower() for item in items)
    if wrong := sorted(digest for digest in digests if not is_digest(digest)):
        raise ConfigError(
            f"programs holds {wrong[0]!r}, but a digest has 64 hexadecimal digits. "
            "`fedet inspect` prints a program's."
        )
    return digests


_Size = Annotated[int | str, PlainValidator(_size)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """What a device will do, whatever a server asks. None means no limit.

    A size is a number of bytes, or a string such as `"64 MB"`.

    Attributes:
        threads: The most threads to compute on.
        max_seconds: The longest time to train, or to evaluate, in one round.
        max_epochs: The most local epochs in one round.
        max_program_size: The largest program to accept.
        max_memory: The largest `Program.working_memory` to load. The machine's own memory is
            a limit too.
        max_cache_size: The room for programs that servers have delivered.
        min_battery: The lowest charge, in percent, at which to work without mains power.
        require_mains: Do not work on battery power.
        max_temperature: The highest reading of any sensor, in °C, at which to work.
        ready: The owner's own check. A function returns True to work, and False or a reason not
            to. A string is a shell command, which exits with 0 to work and may print a reason.
        programs: The digests of the only programs to run.
        require_secagg: Send updates only through SecAgg+, with strong masks.
        require_strong_masks: The same.
        require_dp: Send only updates under record-level or local DP, and no loss or score.
        max_epsilon: The most ε to spend over all runs and programs. It implies `require_dp`.
        delta: The δ at which `max_epsilon` holds.
    """

    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    max_seconds: Annotated[float, Field(gt=0, le=1e9)] | None = None
    max_epochs: Annotated[int, Field(ge=1)] | None = None
    max_program_size: _Size = "1 GB"
    max_memory: _Size = "8 GB"
    max_cache_size: _Size = "2 GB"
    min_battery: Annotated[float, Field(ge=0, le=100), AfterValidator(_percent)] | None = None
    require_mains: bool = False
    max_temperature: Annotated[float, Field(ge=0, le=150)] | None = None
    ready: Annotated[Callable[[], bool | str] | str, PlainValidator(_check)] | None = None
    programs: Annotated[Collection[str], PlainValidator(_digests)] | None = None
    require_secagg: bool = False
    require_strong_masks: bool = False
    require_dp: bool = False
    max_epsilon: Annotated[float, Field(ge=0, le=1e9)] | None = None
    delta: Annotated[float, Field(ge=1e-15, le=0.1)] = 1e-5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _checked(name, value, spelling=name))

    @property
    def requires_dp(self) -> bool:
        """Whether `require_dp` is set, or implied."""
        return self.require_dp or self.max_epsilon is not None


_TYPES = {
    name: TypeAdapter[Any](hint, config={"strict": True, "allow_inf_nan": False})
    for name, hint in Limits.__annotations__.items()
}


def _checked(name: str, value: Any, *, spelling: str) -> Any:
    """The value of the limit `name`, or a `ConfigError` that calls it as its owner did."""
    try:
        return _TYPES[name].validate_python(
            value.item() if isinstance(value, np.generic) else value
        )
    except ValidationError as error:
        rule = (
            error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "must")
        )
        raise ConfigError(f"{spelling} {rule}, not {value!r:.300}.") from None


def with_file(limits: Limits, path: Path) -> Limits:
    """`limits`, overridden by the TOML file at `path` if there is one."""
    try:
        with path.open("rb") as file:
            table = _table(file.read(_LARGEST_FILE + 1))
    except (OSError, ValueError, RecursionError) as error:
        # A broken link is an error, since the owner meant there to be limits.
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return limits
        raise ConfigError(
            f"Cannot read the limits in {path}: {error}. It must be a readable TOML file in UTF-8, "
            'with lines such as max-memory = "256 MB".'
        ) from error
    if not table:
        raise ConfigError(
            f"{path} sets nothing, as after a write that failed, so the owner's limits are "
            "unknown. Restore it. For no limits, remove it or write the line: version = 1"
        )
    try:
        if (version := whole("version", table.pop("version", _VERSION), 1)) > _VERSION:
            raise ConfigError(
                f"It has version {version}, and this fedet reads up to {_VERSION}. Upgrade fedet."
            )
        return dataclasses.replace(limits, **_fields(table))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def admit(limits: Limits, digest: str, size: int, memory: int) -> None:
    """Raise unless `limits` allow a program with this digest, size and working memory."""
    if limits.programs is not None and digest not in limits.programs:
        raise DeclinedError(
            f"This device is pinned to other programs. To allow this one, add {digest} to its "
            "limit 'programs'.",
            code="not-approved",
        )
    _admit_sizes(limits, size, memory)


def load_within(
    limits: Limits, path: str | os.PathLike[str], ptd: str | os.PathLike[str] | None = None
) -> Program:
    """`fedet.load`, but files that are too large are refused before they are read."""
    with contextlib.suppress(OSError, TypeError, ValueError):  # `load` says what is wrong.
        files = path, weights_beside(path) if ptd is None else ptd
        size = sum(Path(file).stat().st_size for file in files if file is not None)
        _admit_sizes(limits, size, 0)
    return load(path, data=ptd)


def _admit_sizes(limits: Limits, size: int, memory: int) -> None:
    for what, needed, allowed, source in (
        ("has", size, limits.max_program_size, "the device's max-program-size"),
        ("works in", memory, limits.max_memory, "the device's max-memory"),
        ("works in", memory, psutil.virtual_memory().total, "the device's whole memory"),
    ):
        if needed > int(allowed):
            raise DeclinedError(
                f"The program {what} {needed:,} bytes, and {source} is {allowed:,}. Allow more, "
                "or export a smaller model or batch.",
                code="limits",
            )


def _table(data: bytes) -> dict[str, Any]:
    """Parse TOML in any form of Unicode. Bytes of another encoding are allowed only in comments."""
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"it is longer than {_LARGEST_FILE // 1024} KiB")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ValueError("it holds NUL bytes, as after a write that failed")
    text = re.sub(r"\r\n?", "\n", text)
    # Text pasted from a web page has no-break spaces. Those inside a string are kept.
    text = re.sub(r"(?m)^[^\"'\n]+", lambda start: start[0].replace("\xa0", " "), text)
    table = tomllib.loads(text)
    if wrong := [key for key, value in table.items() if "\ufffd" in str(value)]:
        raise ValueError(f"the value of {wrong[0]} is in another encoding")
    return table


def _fields(table: dict[str, Any]) -> dict[str, Any]:
    """A file's keys as field names. A mistyped limit must not pass as no limit."""
    known = [name.replace("_", "-") for name in _TYPES]
    fields = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise ConfigError(f"The limits stand at the top of the file. Remove the table [{key}].")
        if (name := key.lower().replace("-", "_")) not in _TYPES:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"They are: {', '.join(known)}."
            raise ConfigError(f"{key!r} is not a limit. {hint}")
        if name in fields:
            raise ConfigError(f"{key!r} is set twice, in two spellings. Keep one.")
        fields[name] = _checked(name, value, spelling=key)
    return fields
