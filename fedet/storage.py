"""Files that are either whole or absent: raw bytes, and versioned sets of named tensors."""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fedet.aliases import Tensors
from fedet.errors import FedetError

__all__ = ["read_tensors", "write_atomic", "write_tensors"]

_HEADER_KEY = "fedet"
_DIGEST_KEY = "fedet-sha256"


def write_atomic(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` with `data`, creating its folder if need be.

    A crash or a full disk at any point leaves the old file as it was.
    """
    target = Path(path)
    prefix = f".{target.name[:100]}."
    temporary = target.parent / f"{prefix}{os.getpid()}-{uuid.uuid4().hex[:8]}.tmp"
    try:
        _make_folder(target.parent)
        _remove_leftovers(target.parent, prefix)
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise FedetError(
            f"Cannot write {target}: {error.strerror or error}. Any earlier file is untouched; "
            "free some space, or name a file in a writable folder."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync_folder(target.parent)


def write_tensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, np.ndarray],
    *,
    kind: str,
    version: int,
    info: Mapping[str, Any] | None = None,
) -> None:
    """Write named tensors and a JSON-able `info` as one safetensors file, atomically.

    `kind` and `version` say what the file is, so that `read_tensors` can refuse another.
    """
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    header = json.dumps(
        {"kind": kind, "version": version, "names": list(arrays), "info": dict(info or {})}
    )
    metadata = {_HEADER_KEY: header, _DIGEST_KEY: _digest(header, arrays)}
    write_atomic(path, safetensors.numpy.save(arrays, metadata=metadata))


def read_tensors(
    path: str | os.PathLike[str], *, kind: str, version: int
) -> tuple[Tensors, dict[str, Any]]:
    """Read a file of `write_tensors`: its tensors, in the order written, and its `info`.

    A damaged file, one of another `kind` and one newer than `version` are refused.
    """
    damaged = f"{path} is damaged or is not a fedet {kind}"
    way_out = "Restore it from a copy, or remove it to start afresh."
    try:
        # One read, so that a writer who replaces the file meanwhile cannot mix two versions.
        data = Path(path).read_bytes()
    except OSError as error:
        raise FedetError(
            f"Cannot read the {kind} {path}: {error.strerror or error}. Check the path."
        ) from error
    try:
        stored = safetensors.numpy.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        header = json.loads(metadata[_HEADER_KEY])
        if header["kind"] != kind:
            raise FedetError(f"{path} is a {header['kind']}, not a {kind}. Check the path.")
        if header["version"] > version:
            raise FedetError(
                f"{path} is a {kind} of version {header['version']}, and this fedet reads up to "
                f"version {version}. Upgrade fedet."
            )
        tensors = {name: stored[name] for name in header["names"]}
        if _digest(metadata[_HEADER_KEY], tensors) != metadata[_DIGEST_KEY]:
            raise FedetError(f"{damaged}: its checksum does not match. {way_out}")
        return tensors, header["info"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FedetError(f"{damaged} ({error!r}). {way_out}") from error


def _digest(header: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for array in tensors.values():
        digest.update(f"{array.dtype.name}{list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        if folder.parent != folder:
            _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _remove_leftovers(folder: Path, prefix: str) -> None:
    """Free the space that killed writers of the same file left behind."""
    pattern = re.compile(re.escape(prefix) + r"(\d{1,9})-[0-9a-f]{8}\.tmp")
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if match := pattern.fullmatch(path.name):
                import psutil  # Leftovers are rare, and start-up time is not free.

                if not psutil.pid_exists(int(match[1])):
                    path.unlink()


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on the file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
