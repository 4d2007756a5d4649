"""Loading, verifying and saving a program."""

import functools
import hashlib
import itertools
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from fedet.errors import ProgramError
from fedet.program import recipe
from fedet.program.base import ALIGNMENT, Base, BaseSpec, MappedBase, base_path, damaged_base
from fedet.program.headers import SEAL, TRAILER, end_of_methods, read_ptd, read_pte
from fedet.program.manifest import CLIP, GRADIENTS_INDEX, MANIFEST, Manifest
from fedet.program.methods import Method, read_methods
from fedet.storage import write_atomic, write_pieces

_RECIPE_PTD = "_default_external_constant.ptd"

FindBase = Callable[[BaseSpec, int], Base]
"""Gives the base of a program, from its description and the length of the program's own part."""


def seal(pte: bytes) -> bytes:
    """``pte`` followed by its digest. ExecuTorch ignores trailing bytes."""
    return pte + hashlib.sha256(pte).digest() + SEAL


class Program:
    """An immutable ExecuTorch training program. Get one from `fedet.export` or `fedet.load`."""

    def __init__(
        self,
        pte: bytes,
        ptd: bytes | None = None,
        find_base: FindBase | None = None,
        *,
        _name: str = "The program",
    ) -> None:
        if pte[4:6] != b"ET":
            raise ProgramError(f"{_name} is not an ExecuTorch .pte file ({len(pte)} bytes).")
        whole = pte
        pte = whole[: end_of_methods(lambda count, start: whole[start : start + count], len(whole))]
        self._pte, self._ptd = pte, ptd
        sealed = pte.endswith(SEAL)
        view = memoryview(pte)
        digest = hashlib.sha256(view[:-TRAILER] if sealed else view)
        damaged = f"{_name} is truncated or altered: %s. Copy or export it again."
        if sealed and digest.digest() != pte[-TRAILER : -len(SEAL)]:
            raise ProgramError(damaged % "its digest does not match")
        digest.update(view[-TRAILER:] if sealed else b"")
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
        self._base = None
        if spec := manifests[0].base:
            find_base = find_base or functools.partial(_base_in, whole)
            self._base = find_base(spec, len(pte))
        elif len(whole) > len(pte):
            raise ProgramError(damaged % "other bytes follow its digest")

    @property
    def digest(self) -> str:
        """The SHA-256 of `pte`, followed by `ptd` if there is one, in hexadecimal."""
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
    def pte(self) -> bytes:
        """The file up to its `base`, which is all of it if there is none."""
        return self._pte

    @property
    def base(self) -> Base | None:
        """The frozen weights, if they are large or quantised. The manifest holds their digest."""
        return self._base

    @property
    def size(self) -> int:
        """The bytes that `save` writes."""
        own = len(self._pte)
        return (_size_with(self._base.size, own) if self._base else own) + len(self._ptd or b"")

    @property
    def ptd(self) -> bytes | None:
        """The contents of the .ptd file, if the program keeps weights in one."""
        return self._ptd

    @property
    def working_memory(self) -> int:
        """Bytes that a step needs for weights, gradients and activations, known before loading."""
        clipping = self._methods[CLIP].arena_bytes if CLIP in self._methods else 0
        return clipping + max(
            self._methods[name].arena_bytes + manifest.delegate_bytes
            for name, manifest in self._manifests.items()
        )

    def to_bytes(self) -> bytes:
        """The contents of the .pte file. This copies a `base` into memory, and `save` does not."""
        return b"".join(self._pieces())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .pte file atomically. External weights go beside it, as a .ptd."""
        if self._ptd is not None:
            write_atomic(Path(path).with_suffix(".ptd"), self._ptd)
        write_pieces(Path(path), self._pieces())

    def manifest_of(self, method: str | None) -> Manifest:
        """The manifest of the training method with this name. None stands for `manifest`."""
        name = method or (self.methods[0] if len(self.methods) == 1 else "forward")
        if name not in self._manifests:
            raise ProgramError(
                f"The program has no training method {name!r}. "
                f"Choose one of {list(self.methods)} with method=."
            )
        return self._manifests[name]

    def _pieces(self) -> Iterator[bytes]:
        if self._base is None:
            yield self._pte
            return
        digest, padding = hashlib.sha256(), bytes(-len(self._pte) % ALIGNMENT)
        for piece in itertools.chain((self._pte, padding), self._base.pieces()):
            digest.update(piece)
            yield piece
        yield digest.digest() + SEAL

    def __reduce__(self) -> tuple[Any, ...]:
        return with_base, (self._pte, self._ptd, self._base)

    def __repr__(self) -> str:
        return f"<fedet.Program {self.digest[:12]}, {self.size:,} bytes>"


def with_base(pte: bytes, ptd: bytes | None, base: Base | None) -> Program:
    """The program of these parts. ``base`` must be the one that its manifest names."""
    return Program(pte, ptd, None if base is None else lambda *_: base)


def _start_of_base(own: int) -> int:
    return own + -own % ALIGNMENT


def _size_with(base: int, own: int) -> int:
    return _start_of_base(own) + base + TRAILER


def _base_in(file: bytes, spec: BaseSpec, own: int) -> Base:
    sound = hashlib.sha256(memoryview(file)[:-TRAILER]).digest() + SEAL
    if len(file) != _size_with(spec.size, own) or not file.endswith(sound):
        raise damaged_base("The program")
    return Base(np.frombuffer(file, np.uint8, spec.size, _start_of_base(own)), spec.digest)


def _base_of(path: Path, spec: BaseSpec, own: int) -> Base:
    """The base at the end of the program's file or, on a device, in a separate file beside it."""
    if path.stat().st_size == own and (apart := base_path(path.parent, spec.digest)).exists():
        return MappedBase(apart, spec.digest, 0, spec.size, trailer=None)
    return MappedBase(path, spec.digest, _start_of_base(own), spec.size, trailer=SEAL)


def load(
    source: str | os.PathLike[str] | bytes, *, data: str | os.PathLike[str] | bytes | None = None
) -> Program:
    """Read and verify a program, made by `fedet.export` or by ExecuTorch's own recipe.

    A file is refused from its first bytes if it is of another kind, if its length disagrees with
    its header, or if it is larger than 16 GiB or than the free memory. Large frozen weights do not
    count towards that, because they are mapped from the file and not read.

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
    path = Path(source)
    find_base = functools.partial(_base_of, path) if path.is_file() else None
    program = Program(pte, ptd, find_base, _name=os.fspath(source))
    if find_base and program.base is None and path.stat().st_size > len(pte):
        raise ProgramError(
            f"{path} is truncated or altered: other bytes follow its digest. Copy or export it "
            "again."
        )
    return program


def weights_beside(path: str | os.PathLike[str]) -> Path | None:
    """The .ptd that belongs to the stock program at `path`. An exported program has none."""
    pte = Path(path)
    found = next(filter(Path.is_file, (pte.with_suffix(".ptd"), pte.with_name(_RECIPE_PTD))), None)
    if found is None or not pte.is_file():
        return None
    with pte.open("rb") as file:
        file.seek(max(0, pte.stat().st_size - len(SEAL)))
        return None if file.read() == SEAL else found


def _read(source: str | os.PathLike[str] | bytes, read: Callable[[Any], bytes]) -> bytes:
    return bytes(source) if isinstance(source, bytes | bytearray | memoryview) else read(source)
