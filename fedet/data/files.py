"""Examples in NumPy's .npy and .npz files, mapped into memory and never unpickled."""

import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from fedet.errors import DataError

Readers = Mapping[str, Callable[[], np.ndarray]]

_ZIP_HEADER = struct.Struct("<26xHH")
_UNNAMED = {"arr_0": "x", "arr_1": "y"}


def load_arrays(path: str | os.PathLike[str], *, x: str = "x", y: str | None = "y") -> Any:
    """The pair `(X, Y)` in a folder of .npy files, or in an .npz file.

    The arrays are mapped into memory, so training reads a batch at a time and the data may be
    larger than memory. Only a compressed .npz is read whole.

    Args:
        path: A folder with `x.npy` and `y.npy`, or an .npz file with arrays of those names.
        x: The name of the inputs. Several, such as `x.ids` and `x.mask`, become a dict, and
            `x.0` and `x.1` a tuple.
        y: The name of the targets, or None for a program that takes none.
    """
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"load_arrays takes the path of a folder or an .npz, not {path!r:.80}.")
    source = Path(path)
    try:
        source = source.expanduser()
        if source.is_dir():
            files = {file.stem: partial(_from_file, file) for file in source.glob("[!.]*.npy")}
            if not files:
                inside = sorted(file.name for file in source.glob("[!.]*"))
                raise DataError(
                    f"{source} has no .npy files, only {inside[:10]}. Name the folder that has "
                    "x.npy and y.npy, or an .npz file."
                )
            return _pair(source, files, x, y)
        if source.suffix == ".npy":
            raise DataError(f"{source} is one array. Name the folder that has x.npy and y.npy.")
        with zipfile.ZipFile(source) as archive:
            members = {
                member.filename.removesuffix(".npy"): partial(_from_zip, source, archive, member)
                for member in archive.infolist()
            }
            if members.keys() == _UNNAMED.keys() and (x, y) == ("x", "y"):
                members = {_UNNAMED[name]: reader for name, reader in members.items()}
            return _pair(source, members, x, y)
    except (OSError, EOFError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot read examples from {source}: {error}. Name a folder of .npy files, or a "
            "whole .npz file."
        ) from error


def _pair(source: Path, readers: Readers, x: str, y: str | None) -> tuple[Any, Any]:
    def tree(name: str) -> Any:
        if same := [key for key in (name, name.upper()) if key in readers]:
            return readers[same[0]]()
        keys = [key.removeprefix(f"{name}.") for key in readers if key.startswith(f"{name}.")]
        if not keys:
            raise DataError(
                f"{source} has no array named {name!r}, only {sorted(readers)[:10]}. Rename it, "
                "or choose with fedet.data.load_arrays(path, x=..., y=...)."
            )
        heads = sorted({key.split(".")[0] for key in keys})
        if all(head.isdigit() for head in heads):
            return tuple(tree(f"{name}.{head}") for head in sorted(heads, key=int))
        return {head: tree(f"{name}.{head}") for head in heads}

    return tree(x), None if y is None else tree(y)


def _from_file(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _mapped(str(path), file, path.stat().st_size)


def _from_zip(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    name = f"{member.filename} in {path}"
    if member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
            return _mapped(name, file, min(file.tell() + member.file_size, path.stat().st_size))
    if member.file_size > (room := _free_memory()):
        raise DataError(
            f"{name} unpacks to {member.file_size:,} bytes, and {room:,} are free. Save it with "
            "np.save or np.savez, whose files are read a batch at a time."
        )
    with archive.open(member) as stream:
        _header(name, stream, member.file_size)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _mapped(name: str, file: IO[bytes], end: int) -> np.ndarray:
    shape, fortran, dtype = _header(name, file, end)
    start = file.tell()
    memory = np.memmap(file, mode="r")  # It knows its file, so a worker can map the same one.
    if hasattr(mmap, "MADV_RANDOM") and len(memory) > _free_memory():
        # Reading ahead of shuffled rows would fill memory with pages that are never used.
        cast(mmap.mmap, memory.base).madvise(mmap.MADV_RANDOM)
    return np.ndarray(shape, dtype, memory, start, order="F" if fortran else "C")


def _header(name: str, file: IO[bytes], end: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an .npy header, and check it against the bytes from there to `end`."""
    formats = np.lib.format
    try:
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:  # NumPy's header parser lets tokenizer errors through.
        raise DataError(f"{name} is not an .npy array ({error}). Save it with np.save.") from error
    if dtype.kind not in "biuf":
        raise DataError(
            f"{name} has dtype {dtype}, and fedet reads only numbers: it never unpickles. "
            "Save a rectangular array of numbers."
        )
    needed, present = math.prod(shape) * dtype.itemsize, end - file.tell()
    if min(shape, default=0) < 0 or needed > present:
        raise DataError(
            f"{name} is cut short: shape {shape} needs {needed:,} bytes, and it has {present:,}. "
            "Copy it again."
        )
    return shape, fortran, dtype


def _free_memory() -> int:
    import psutil  # A process that only loads a program need not pay for it.

    return int(psutil.virtual_memory().available)
