"""Files that are either whole or absent: raw bytes, and versioned sets of named tensors."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedet.aliases import Tensors
from fedet.errors import FedetError

__all__ = [
    "fits_in_memory",
    "read_tensors",
    "size_on_disk",
    "stamp_of",
    "state_folder",
    "write_atomic",
    "write_pieces",
    "write_tensors",
]

_HEADER_KEY = "fedet"
_DIGEST_KEY = "fedet-sha256"
_SURELY_FITS = 2**24
_BLOCK = 2**16
_TEMPORARY = re.compile(r"\.(?P<name>.+)\.(?P<pid>\d{1,9})-[0-9a-f]{8}\.tmp")
_LONGEST_WRITE = 3600  # Seconds, after which a write counts as abandoned.


def state_folder() -> Path:
    """Where fedet keeps the runs and the nodes that are given no folder."""
    import platformdirs  # Few processes need it, and start-up time is not free.

    return platformdirs.user_state_path("fedet")


def fits_in_memory(size: int) -> bool:
    """Whether the machine has `size` bytes of memory free."""
    if size <= _SURELY_FITS:
        return True
    import psutil  # Most files are small, and start-up time is not free.

    return size <= psutil.virtual_memory().available


def stamp_of(file: Path | int) -> tuple[int, ...]:
    """A value that changes whenever the file at this path or descriptor is written or replaced."""
    status = os.stat(file)  # noqa: PTH116
    return status.st_ino, status.st_size, status.st_ctime_ns


def size_on_disk(*files: Path) -> int:
    """The bytes in `files` together. One that is absent counts as empty."""
    total = 0
    for file in files:
        with contextlib.suppress(OSError):
            total += file.stat().st_size
    return total


def write_atomic(path: str | os.PathLike[str], *data: bytes | memoryview) -> None:
    """Replace the file at `path` with the pieces of `data`, creating its folder if need be.

    A crash or a full disk at any point leaves the old file as it was.
    """
    write_pieces(path, data)


def write_pieces(path: str | os.PathLike[str], data: Iterable[bytes | memoryview]) -> None:
    """`write_atomic` for more than should be in memory at once."""
    with _replacing(Path(path)) as temporary, temporary.open("wb") as file:
        file.writelines(data)


def write_tensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, np.ndarray],
    *,
    kind: str,
    version: int,
    info: Mapping[str, Any] | None = None,
    only_if_changed: bool = False,
    secret: bool = False,
) -> None:
    """Write named tensors and a JSON-able `info` as one safetensors file, atomically.

    Contiguous tensors go from their own memory to the file, with no copy. `kind` and `version` say
    what the file is, so that `read_tensors` can refuse another. With `only_if_changed`, a sound
    file that already has the same checksum is left alone. Only its owner can read a `secret` one.
    """
    arrays = {name: _storable(name, array) for name, array in tensors.items()}
    header = json.dumps(
        {"kind": kind, "version": version, "names": list(arrays), "info": dict(info or {})}
    )
    metadata = {_HEADER_KEY: header, _DIGEST_KEY: _digest(header, arrays)}
    if not (only_if_changed and _holds(Path(path), metadata, arrays)):
        with _replacing(Path(path), 0o600 if secret else 0o666) as temporary:
            save_file(arrays, temporary, metadata)


def read_tensors(
    path: str | os.PathLike[str], *, kind: str, version: int
) -> tuple[Tensors, dict[str, Any]]:
    """Read a file of `write_tensors`: its tensors, in the order written, and its `info`.

    A damaged file is refused. So are, from their headers alone, one of another `kind`, one newer
    than `version` and one that is larger than the free memory.
    """
    try:
        with _opened(Path(path)) as file:
            metadata = file.metadata()
            header = json.loads(metadata[_HEADER_KEY])
            if header["kind"] != kind:
                raise FedetError(f"{path} is a {header['kind']}, not a {kind}. Check the path.")
            if header["version"] > version:
                raise FedetError(
                    f"{path} is a {kind} of version {header['version']}, and this fedet reads up "
                    f"to version {version}. Upgrade fedet."
                )
            if set(file.keys()) != set(header["names"]):
                raise ValueError("it holds other tensors than it lists")
            if not fits_in_memory(size_on_disk(Path(path))):
                raise MemoryError
            tensors = {name: file.get_tensor(name) for name in header["names"]}
        if _digest(metadata[_HEADER_KEY], tensors) != metadata[_DIGEST_KEY]:
            raise ValueError("its checksum does not match")
        return tensors, header["info"]
    except OSError as error:
        raise FedetError(
            f"Cannot read the {kind} {path}: {error.strerror or error}. Check the path."
        ) from error
    except MemoryError:
        raise FedetError(
            f"The {kind} {path} needs more memory than this process can get. Free some."
        ) from None
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        is_clear = type(error) in (SafetensorError, ValueError)
        cause = f"{error!s:.200}" if is_clear else f"its header has a {error!r:.200}"
        raise FedetError(
            f"{path} is damaged or is not a fedet {kind}: {cause}. Restore it from a copy, or "
            "remove it to start afresh."
        ) from error


@contextlib.contextmanager
def _replacing(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a temporary file, which takes the place of `target` once it is on the disk.

    It has a folder of its own, since safetensors makes a further temporary file beside it.
    """
    name = target.name[:100]
    temporary = target.parent / f".{name}.{os.getpid()}-{uuid.uuid4().hex[:8]}.tmp" / "new"
    try:
        _make_folder(target.parent)
        _remove_leftovers(target.parent, name)
        temporary.parent.mkdir()
        temporary.touch(mode)
        usual_mode = temporary.stat().st_mode
        yield temporary
        if temporary.stat().st_mode != usual_mode:  # safetensors lets only the owner read.
            temporary.chmod(usual_mode)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except (OSError, SafetensorError) as error:
        raise FedetError(
            f"Cannot write {target}: {getattr(error, 'strerror', None) or error}. Any earlier "
            "file is untouched; free some space, or name a file in a writable folder."
        ) from error
    finally:
        shutil.rmtree(temporary.parent, ignore_errors=True)
    _sync_folder(target.parent)


def _opened(path: Path) -> safe_open:
    """A tensor file, from which each tensor is read straight into an array of its own."""
    # safetensors calls any file that it cannot open absent, and only absence means a fresh start.
    path.open("rb").close()
    try:
        return safe_open(path, "numpy", backend="pread")
    except FileNotFoundError:
        raise OSError("it could not be opened") from None


def _holds(path: Path, metadata: dict[str, str], arrays: Tensors) -> bool:
    """Whether the file has just these contents. They are compared a block at a time."""
    with contextlib.suppress(OSError, SafetensorError), _opened(path) as stored:
        if stored.metadata() != metadata or set(stored.keys()) != arrays.keys():
            return False
        pieces = [_memory(arrays[name]) for name in stored.offset_keys()]
        blocks = (each[at : at + _BLOCK] for each in pieces for at in range(0, len(each), _BLOCK))
        with path.open("rb") as file:
            file.seek(-sum(map(len, pieces)), os.SEEK_END)
            return all(file.read(len(block)) == bytes(block) for block in blocks)
    return False


def _storable(name: str, value: np.ndarray) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or array.itemsize > 8 or name == "__metadata__":
        raise FedetError(f"A tensor file cannot hold {name!r}, of dtype {array.dtype}.")
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _memory(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _digest(header: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(str.encode(header))
    for array in tensors.values():
        digest.update(f"{array.dtype.name}{list(array.shape)}".encode())
        digest.update(_memory(array))
    return digest.hexdigest()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        if folder.parent != folder:
            _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _remove_leftovers(folder: Path, name: str) -> None:
    """Free the space of killed writers: at once for the file `name`, and for others in time."""
    for path in folder.glob(".*.tmp"):
        if match := _TEMPORARY.fullmatch(path.name):
            import psutil  # Leftovers are rare, and start-up time is not free.

            with contextlib.suppress(OSError):
                is_dead = match["name"] == name and not psutil.pid_exists(int(match["pid"]))
                if is_dead or time.time() - path.stat().st_mtime > _LONGEST_WRITE:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on the file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
