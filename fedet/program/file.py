"""Loading, verifying and saving a program."""

import hashlib
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fedet.errors import ProgramError
from fedet.program import recipe
from fedet.program.headers import read_ptd, read_pte
from fedet.program.manifest import GRADIENTS_INDEX, MANIFEST, Manifest
from fedet.program.methods import Method, read_methods
from fedet.storage import write_atomic

_SEAL = b"fedet-sha256"
_RECIPE_PTD = "_default_external_constant.ptd"
_TRAILER = hashlib.sha256().digest_size + len(_SEAL)


def seal(pte: bytes) -> bytes:
    """``pte`` followed by its digest. ExecuTorch ignores trailing bytes."""
    return pte + hashlib.sha256(pte).digest() + _SEAL


class Program:
    """An immutable ExecuTorch training program. Get one from `fedet.export` or `fedet.load`."""

    def __init__(self, pte: bytes, ptd: bytes | None = None, *, _name: str = "The program") -> None:
        self._pte, self._ptd = pte, ptd
        if pte[4:6] != b"ET":
            raise ProgramError(f"{_name} is not an ExecuTorch .pte file ({len(pte)} bytes).")
        sealed = pte.endswith(_SEAL)
        view = memoryview(pte)
        digest = hashlib.sha256(view[:-_TRAILER] if sealed else view)
        damaged = f"{_name} is truncated or altered: %s. Copy or export it again."
        if sealed and digest.digest() != pte[-_TRAILER : -len(_SEAL)]:
            raise ProgramError(damaged % "its digest does not match")
        digest.update(view[-_TRAILER:] if sealed else b"")
        digest.update(ptd or b"")
        self._digest = digest.hexdigest()
        try:
            self._methods = read_methods(pte)
        except struct.error as error:
            raise ProgramError(damaged % error) from error
        if MANIFEST in self._methods:
            if not sealed:
                raise ProgramError(damaged % "its digest is missing")
            manifests = [Manifest.from_json(str(self._methods[MANIFEST].outputs[0]))]
        else:
            joint = [name for name in self._methods if GRADIENTS_INDEX + name in self._methods]
            manifests = [recipe.describe(name, self._methods) for name in joint]
        if not manifests:
            raise ProgramError(
                f"{_name} is inference-only: none of its methods {list(self._methods)} has "
                "gradients. Export the model with fedet.export."
            )
        self._manifests = {manifest.method: manifest for manifest in manifests}

    @property
    def digest(self) -> str:
        """The SHA-256 of the file, followed by its .ptd if it has one, in hexadecimal."""
        return self._digest

    @property
    def methods(self) -> tuple[str, ...]:
        """The names of the training methods."""
        return tuple(self._manifests)

    @property
    def manifest(self) -> Manifest:
        """The manifest of the only training method, or else of ``forward``."""
        return self.manifest_of(None)

    @property
    def signatures(self) -> Mapping[str, Method]:
        """The inputs and outputs of every method in the file, by name."""
        return MappingProxyType(self._methods)

    @property
    def ptd(self) -> bytes | None:
        """The contents of the .ptd file, if the program keeps weights in one."""
        return self._ptd

    @property
    def working_memory(self) -> int:
        """Bytes that a step needs for weights, gradients and activations, known before loading."""
        return max(
            self._methods[name].arena_bytes + manifest.delegate_bytes
            for name, manifest in self._manifests.items()
        )

    def to_bytes(self) -> bytes:
        """The contents of the .pte file."""
        return self._pte

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .pte file atomically. External weights go beside it, as a .ptd."""
        if self._ptd is not None:
            write_atomic(Path(path).with_suffix(".ptd"), self._ptd)
        write_atomic(Path(path), self._pte)

    def manifest_of(self, method: str | None) -> Manifest:
        """The manifest of the training method with this name. None stands for `manifest`."""
        name = method or (self.methods[0] if len(self.methods) == 1 else "forward")
        if name not in self._manifests:
            raise ProgramError(
                f"The program has no training method {name!r}. "
                f"Choose one of {list(self.methods)} with method=."
            )
        return self._manifests[name]

    _manifest = manifest_of

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._pte, self._ptd)

    def __repr__(self) -> str:
        return f"<fedet.Program {self.digest[:12]}, {len(self._pte):,} bytes>"


def load(
    source: str | os.PathLike[str] | bytes, *, data: str | os.PathLike[str] | bytes | None = None
) -> Program:
    """Read and verify a program, made by `fedet.export` or by ExecuTorch's own recipe.

    A file is refused from its first bytes if it is of another kind, if its length disagrees with
    its header, or if it is larger than 16 GiB or than the free memory.

    Args:
        source: The path of a .pte file, or its contents.
        data: The .ptd file of a stock program with external weights. The default is the file of
            the same name beside ``source``, or else of the name that the recipe gives it.
    """
    pte = _read(source, read_pte)
    if not isinstance(source, str | os.PathLike):
        return Program(pte, None if data is None else _read(data, read_ptd))
    if data is None:
        data = weights_beside(source)
    ptd = None if data is None else _read(data, read_ptd)
    return Program(pte, ptd, _name=os.fspath(source))


def weights_beside(path: str | os.PathLike[str]) -> Path | None:
    """The .ptd that belongs to the stock program at `path`. An exported program has none."""
    pte = Path(path)
    found = next(filter(Path.is_file, (pte.with_suffix(".ptd"), pte.with_name(_RECIPE_PTD))), None)
    if found is None or not pte.is_file():
        return None
    with pte.open("rb") as file:
        file.seek(max(0, pte.stat().st_size - len(_SEAL)))
        return None if file.read() == _SEAL else found


def _read(source: str | os.PathLike[str] | bytes, read: Callable[[Any], bytes]) -> bytes:
    return bytes(source) if isinstance(source, bytes | bytearray | memoryview) else read(source)
