"""The tensors that a device keeps for each program. docs/formats.md gives the layout."""

import contextlib
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fedet.aliases import Tensors
from fedet.checks import checked_digest, is_digest
from fedet.errors import FedetError, StateError
from fedet.storage import read_tensors, write_tensors

KINDS = {
    "personal": "personal state",
    "residual": "compression residual",
    "algorithm": "algorithm state",
    "global": "global model",
}
_LATEST = "latest program"
_VERSIONS = {KINDS["global"]: 2, KINDS["residual"]: 2}  # The others are at 1.


class DiskStore:
    """A client's store that outlives the process, with one file for each key.

    A key is a program's digest, a dot and one of `KINDS`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._latest = folder / "latest.safetensors"

    def get(self, key: str, /) -> Tensors | None:
        found = self.read(key)
        return None if found is None else found[0]

    def __setitem__(self, key: str, tensors: Tensors, /) -> None:
        path, kind = self._place(key)
        write_tensors(path, tensors, kind=kind, version=_VERSIONS.get(kind, 1))

    def read(self, key: str) -> tuple[Tensors, dict[str, Any]] | None:
        """A key's tensors and their `info`. A damaged file raises, and is left as it is."""
        return _read(*self._place(key))

    def stored(self) -> list[str]:
        """The keys that have a file."""
        paths = (path for name in KINDS for path in self.folder.glob(f"*/{name}.safetensors"))
        return sorted(
            f"{path.parent.name}.{path.stem}" for path in paths if is_digest(path.parent.name)
        )

    def latest(self) -> str | None:
        """The digest of the program whose global model came last."""
        found = _read(self._latest, _LATEST)
        return None if found is None else checked_digest(found[1].get("program"))

    def save_global(self, digest: str, tensors: Tensors, info: Mapping[str, Any]) -> None:
        """Keep a global model. Flash wears out, so a file that would not change is not written.

        The server has the original, so a damaged copy is simply replaced.
        """
        path, kind = self._place(f"{digest}.global")
        update = partial(write_tensors, only_if_changed=True)
        update(path, tensors, kind=kind, version=_VERSIONS[kind], info=info)
        update(self._latest, {}, kind=_LATEST, version=1, info={"program": digest})

    def remove(self, digest: str, names: Collection[str]) -> None:
        """Remove these `KINDS` of a program's state, and its folder if that is then empty."""
        for name in names:
            self.path(f"{digest}.{name}").unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self.folder / checked_digest(digest)).rmdir()

    def path(self, key: str) -> Path:
        """The file of a key."""
        return self._place(key)[0]

    def _place(self, key: str) -> tuple[Path, str]:
        digest, _, name = key.partition(".")
        if name not in KINDS:
            raise StateError(f"A device keeps {list(KINDS)} for each program, not {key!r:.80}.")
        return self.folder / checked_digest(digest) / f"{name}.safetensors", KINDS[name]


def _read(path: Path, kind: str) -> tuple[Tensors, dict[str, Any]] | None:
    try:
        return read_tensors(path, kind=kind, version=_VERSIONS.get(kind, 1))
    except FedetError as error:
        # Only absence means a fresh start. A file that cannot be read must not be replaced.
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
