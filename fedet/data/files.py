"""Examples in NumPy's .npy and .npz files, mapped into memory and never unpickled."""

import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedet.data.names import folded
from fedet.data.npy import Archive, read_npy
from fedet.errors import DataError

Readers = Mapping[str, Callable[[], np.ndarray]]

_UNNAMED = {"arr_0": "x", "arr_1": "y"}
_MOST_ARRAYS = 1000
_DEEPEST = 16
_DAMAGE = (
    OSError, EOFError, OverflowError, RuntimeError, TypeError, ValueError, struct.error,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def load_arrays(path: str | os.PathLike[str], *, x: str = "x", y: str | None = "y") -> Any:
    """The pair `(X, Y)` in a folder of .npy files, or in an .npz file.

    The arrays are mapped into memory, so training reads a batch at a time and the data may be
    larger than memory. Only a compressed .npz is read whole. A file that is damaged, or that holds
    more than its header says, is refused.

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
            return _pair(source, _in_folder(source), x, y)
        if source.suffix.lower() == ".npy":
            raise DataError(f"{source} is one array. Name the folder that has x.npy and y.npy.")
        with source.open("rb") as file:
            archive = Archive(source, file)
            members = {
                member.filename.removesuffix(".npy"): partial(archive.read, member)
                for member in archive.members
            }
            if members.keys() == _UNNAMED.keys() and (x, y) == ("x", "y"):
                members = {_UNNAMED[name]: reader for name, reader in members.items()}
            return _pair(source, members, x, y)
    except MemoryError as error:
        raise DataError(
            f"{source} needs more memory than is free: {error}. Save it with np.save or np.savez, "
            "whose files are read a batch at a time."
        ) from None
    except _DAMAGE as error:
        raise DataError(
            f"Cannot read examples from {source}: {error}. Name a folder of .npy files, or a "
            "whole .npz file."
        ) from error


def _in_folder(folder: Path) -> Readers:
    inside = sorted(folder.glob("[!.]*"))
    files = {file.stem: partial(read_npy, file) for file in inside if file.suffix.lower() == ".npy"}
    if not files:
        raise DataError(
            f"{folder} has no .npy files, only {[file.name for file in inside[:10]]}. Name the "
            "folder that has x.npy and y.npy, or an .npz file."
        )
    return files


def _pair(source: Path, readers: Readers, x: str, y: str | None) -> tuple[Any, Any]:
    def tree(name: str, other: str | None) -> Any:
        others = {} if other is None else _under(readers, other)
        found = _under(readers, name)
        if not found:
            raise DataError(
                f"{source} has no array named {name!r}, only {sorted(readers)[:10]}. Rename it, "
                "or choose with fedet.data.load_arrays(path, x=..., y=...)."
            )
        if len(found) > _MOST_ARRAYS or max(map(len, found.values())) > _DEEPEST:
            raise DataError(
                f"{source} has too many arrays under {name!r}: fedet reads up to {_MOST_ARRAYS}, "
                f"nested {_DEEPEST} deep. Stack the examples into one array for each input."
            )
        if others.keys() < found.keys():  # As with x="data" and y="data.label".
            found = {key: parts for key, parts in found.items() if key not in others}
        return _nested(source, readers, found)

    return tree(x, y), None if y is None else tree(y, x)


def _under(readers: Readers, name: str) -> dict[str, list[str]]:
    """The arrays called `name` or `name.PART...`, each with those parts. Exact spelling wins."""
    depth = name.count(".") + 1
    parts = {key: key.split(".") for key in readers}
    for spell in (str, folded):
        found = {
            k: p[depth:] for k, p in parts.items() if spell(".".join(p[:depth])) == spell(name)
        }
        if found:
            break
    return found


def _nested(source: Path, readers: Readers, found: dict[str, list[str]]) -> Any:
    if not all(found.values()):
        if len(found) > 1:
            raise DataError(
                f"{source} has the arrays {sorted(found)[:10]}, and it is not clear which are "
                "meant. Keep one, or give each its own key, as in x.ids and x.mask."
            )
        return readers[next(iter(found))]()
    branches: dict[str, dict[str, list[str]]] = {}
    for key, (head, *rest) in sorted(found.items()):
        branches.setdefault(head, {})[key] = rest
    items = {head: _nested(source, readers, branch) for head, branch in branches.items()}
    if not all(head.isdecimal() for head in items):
        return items
    numbers = sorted(map(int, items))
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise DataError(
            f"{source} has the arrays {sorted(found)[:10]}, whose numbers skip or repeat. Add the "
            "one that is missing, or number them from 0."
        )
    return tuple(items[head] for head in sorted(items, key=int))
