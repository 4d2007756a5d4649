"""Files that are either whole or absent: raw bytes, and versioned sets of named tensors."""

import contextlib
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import FedetError

__all__ = [
    "fits_in_memory",
    "read_tensors",
    "size_on_disk",
    "stamp_of",
    "write_atomic",
    "write_pieces",
    "write_tensors",
]

_HEADER_KEY = "fedet"
_DIGEST_KEY = "fedet-sha256"
_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000  # The safetensors format's own limit.
_SURELY_FITS = 2**24
_BLOCK = 2**16
# The safetensors library builds a whole file in memory, so the format is written out here.
_DTYPES = {
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# `stamp_of` each file when this process last knew it to be sound.
_sound: dict[Path, tuple[int, ...]] = {}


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
    target = Path(path)
    prefix = f".{target.name[:100]}."
    temporary = target.parent / f"{prefix}{os.getpid()}-{uuid.uuid4().hex[:8]}.tmp"
    try:
        _make_folder(target.parent)
        _remove_leftovers(target.parent, prefix)
        with temporary.open("xb") as file:
            file.writelines(data)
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
    only_if_changed: bool = False,
) -> None:
    """Write named tensors and a JSON-able `info` as one safetensors file, atomically.

    Contiguous tensors go from their own memory to the file, with no copy. `kind` and `version` say
    what the file is, so that `read_tensors` can refuse another. With `only_if_changed`, a sound
    file that already has the same checksum is left alone.
    """
    arrays = {name: _storable(name, array) for name, array in tensors.items()}
    header = json.dumps(
        {"kind": kind, "version": version, "names": list(arrays), "info": dict(info or {})}
    )
    entries: dict[str, Any] = {
        _METADATA: {_HEADER_KEY: header, _DIGEST_KEY: _digest(header, arrays)}
    }
    pieces, end = [], 0
    # The widest first, which aligns each tensor for a reader that maps the file.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        span = [end, end := end + array.nbytes]
        entries[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        pieces.append(_memory(array))
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise FedetError(
            f"Cannot write {path}: its names and info take {len(text):,} bytes, and the limit is "
            f"{_LONGEST_HEADER:,}. Any earlier file is untouched."
        )
    head = len(text).to_bytes(8, "little") + text
    if only_if_changed:
        _write_if_changed(Path(path), head, pieces)
    else:
        write_atomic(path, head, *pieces)


def read_tensors(
    path: str | os.PathLike[str], *, kind: str, version: int
) -> tuple[Tensors, dict[str, Any]]:
    """Read a file of `write_tensors`: its tensors, in the order written, and its `info`.

    A damaged file is refused. So are, from their headers alone, one of another `kind`, one newer
    than `version` and one that is larger than the free memory.
    """
    try:
        # One open file, so that a writer who replaces it meanwhile cannot mix two versions.
        with Path(path).open("rb") as file:
            entries = _read_entries(file)
            metadata = entries.pop(_METADATA)
            header = json.loads(metadata[_HEADER_KEY])
            if header["kind"] != kind:
                raise FedetError(f"{path} is a {header['kind']}, not a {kind}. Check the path.")
            if header["version"] > version:
                raise FedetError(
                    f"{path} is a {kind} of version {header['version']}, and this fedet reads up "
                    f"to version {version}. Upgrade fedet."
                )
            if entries.keys() != set(header["names"]):
                raise ValueError("it holds other tensors than it lists")
            stored = _read_arrays(file, entries)
        tensors = {name: stored[name] for name in header["names"]}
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
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = str(error) if type(error) is ValueError else f"its header has a {error!r:.200}"
        raise FedetError(
            f"{path} is damaged or is not a fedet {kind}: {cause}. Restore it from a copy, or "
            "remove it to start afresh."
        ) from error


def _storable(name: str, value: np.ndarray) -> np.ndarray:
    array = np.asarray(value)
    if (dtype := array.dtype.newbyteorder("<")) not in _CODES or name == _METADATA:
        raise FedetError(f"A tensor file cannot hold {name!r}, of dtype {array.dtype}.")
    return np.asarray(array, dtype, order="C")


def _memory(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _write_if_changed(path: Path, head: bytes, pieces: list[memoryview]) -> None:
    """Write the file unless it already has these bytes.

    `head` holds the checksum, so it is enough to tell two models apart. The rest is compared, to
    find damage, only if the file has changed since this process last saw it.
    """
    blocks = (piece[at : at + _BLOCK] for piece in pieces for at in range(0, len(piece), _BLOCK))
    is_current = False
    with contextlib.suppress(OSError), path.open("rb") as file:
        is_current = file.read(len(head)) == head and (
            _sound.get(path) == stamp_of(path)
            or (all(file.read(len(b)) == bytes(b) for b in blocks) and not file.read(1))
        )
    if not is_current:
        write_atomic(path, head, *pieces)
    with contextlib.suppress(OSError):
        _sound[path] = stamp_of(path)


def _read_entries(file: BufferedReader) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_HEADER or file.peek(1)[:1] != b"{":
        raise ValueError("it does not begin like a safetensors file")
    return json.loads(file.read(length))


def _read_arrays(file: BufferedReader, entries: dict[str, Any]) -> Tensors:
    """Each tensor, read straight into an array of its own."""
    ordered = sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
    end = 0
    for name, entry in ordered:
        size = math.prod(map(int, entry["shape"])) * _DTYPES[entry["dtype"]].itemsize
        if entry["data_offsets"] != [end, end := end + size]:
            raise ValueError(f"the place of {name!r:.80} does not fit its shape")
    if (present := os.fstat(file.fileno()).st_size - file.tell()) != end:
        raise ValueError(f"its tensors take {end:,} bytes, and it has {present:,}")
    if not fits_in_memory(end):
        raise MemoryError
    arrays = {name: np.empty(entry["shape"], _DTYPES[entry["dtype"]]) for name, entry in ordered}
    for array in arrays.values():
        file.readinto(_memory(array))
    return arrays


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
