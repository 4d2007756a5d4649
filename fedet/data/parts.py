"""The examples that a device keeps at a path: in one file, or in a folder that gains files."""

import math
import os
import re
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedet.checks import whole
from fedet.data.arrays import leaves, map_leaves
from fedet.data.base import Source
from fedet.data.files import load_arrays
from fedet.data.source import as_source
from fedet.errors import DataError

_STILL_WRITTEN = 60  # Seconds in which a file that cannot be read may be an unfinished one.
_UNFINISHED = (".tmp", ".part")


@dataclass(frozen=True)
class Newest:
    """The last `rows` examples at `path`, for a client's `train=` or `test=`."""

    path: str | os.PathLike[str]
    rows: int

    def __post_init__(self) -> None:
        whole("rows", self.rows, 1)

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def examples_at(path: str | os.PathLike[str], y: str | None) -> Any:
    """What `load_arrays` gives, or the rows of all a folder's .npz files in order of name.

    It is None for a folder that has no rows yet.
    """
    place, wanted = Path(path).expanduser(), path.rows if isinstance(path, Newest) else math.inf
    inside = sorted(place.glob("[!.]*"), key=_in_natural_order)
    inside = [file for file in inside if file.suffix.lower() not in _UNFINISHED]
    files = [file for file in inside if file.suffix.lower() == ".npz"]
    if (
        not place.is_dir()
        or (inside and not files)
        or any(f.suffix.lower() == ".npy" for f in inside)
    ):
        if wanted == math.inf:
            return load_arrays(place, y=y)
        files = [place]
    parts, count = list[tuple[Path, Any]](), 0
    for file in reversed(files):
        if count >= wanted:
            break
        try:
            pair = load_arrays(file, y=y)
        except DataError:
            if file == place or time.time() - file.stat().st_mtime > _STILL_WRITTEN:
                raise
            continue
        if size := len(as_source(pair)):
            start = int(max(count + size - wanted, 0))
            parts.append((file, map_leaves(partial(_tail, start), pair, "")))
            count += size - start
    return _Parts(parts[::-1]) if parts else None


class _Parts(Source):
    """Reads a batch at a time, so that the files together may be larger than memory."""

    may_draw = False

    def __init__(self, parts: list[tuple[Path, Any]]) -> None:
        shapes = [{name: a.shape[1:] for name, a in _named(pair).items()} for _, pair in parts]
        for (file, _), shape in zip(parts, shapes, strict=True):
            if shape != shapes[-1]:
                raise DataError(
                    f"The rows of {file} have the shapes {shape}, but those of {parts[-1][0]} "
                    f"have {shapes[-1]}. Move one of the files away."
                )
        self._form, self._arrays = parts[0][1], [_named(pair) for _, pair in parts]
        self._starts = np.cumsum([0, *(len(as_source(pair)) for _, pair in parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        owners = np.searchsorted(self._starts, indices, "right") - 1
        order = np.argsort(np.argsort(owners, kind="stable"))
        rows = {part: indices[owners == part] - self._starts[part] for part in np.unique(owners)}

        def gather(name: str, first: np.ndarray) -> np.ndarray:
            pieces = [self._arrays[part][name][rows[part]] for part in rows]
            return np.concatenate(pieces or [first[:0]])[order]

        return map_leaves(gather, self._form[0], "x"), map_leaves(gather, self._form[1], "y")


def _named(pair: Any) -> dict[str, np.ndarray]:
    return leaves(pair[0], "x") | leaves(pair[1], "y")


def _tail(start: int, _: str, array: np.ndarray) -> np.ndarray:
    return array[start:]


def _in_natural_order(file: Path) -> list[Any]:
    """So that day-9 comes before day-10."""
    words = re.split(r"([0-9]+)", file.stem)
    return [int(word) if index % 2 else word for index, word in enumerate(words)]
