"""The programs that a device holds: those installed for good, and a cache of delivered ones."""

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from fedet.aliases import Tensors
from fedet.device import programs
from fedet.device.limits import Limits, admit
from fedet.device.programs import ProgramFolder
from fedet.device.state import DiskStore
from fedet.errors import DeclinedError, FedetError, ProgramError
from fedet.program import Program


class ProgramStore:
    """A device's programs, kept within its owner's limits as they are at each call.

    Attributes:
        installed: What `fedet install` put there. Nothing removes those.
        cached: What servers and apps brought. The least recently used go when room is short.
    """

    def __init__(self, folder: Path, limits: Callable[[], Limits], state: DiskStore) -> None:
        self.installed = ProgramFolder(folder / "installed")
        self.cached = ProgramFolder(folder / "cache", self.installed.bases)
        self._limits, self._state = limits, state

    def __contains__(self, digest: str) -> bool:
        """Whether the program has a file here. Unlike `find`, this does not read it."""
        return digest in self.installed or digest in self.cached

    def admit(self, program: Program) -> None:
        """Raise a `DeclinedError` unless the limits allow this program."""
        admit(self._limits(), program.digest, program.size, program.working_memory)

    def find(self, digest: str) -> Program | None:
        """Read and verify a program. It is None if it is absent or damaged."""
        return self.installed.get(digest) or self.cached.get(digest)

    def only_installed(self) -> Program:
        """The program to run when no server names one."""
        digests, folder = self.installed.digests(), self.installed.path
        if len(digests) != 1:
            raise ProgramError(
                f"The server names no program, and {folder} has {len(digests)}. "
                "Leave exactly one there with `fedet install`, or run fedet.server_app."
            )
        if (program := self.installed.get(digests[0])) is None:
            raise ProgramError(
                f"The program {digests[0][:12]} in {folder} is damaged. Install it again."
            )
        return program

    def install(self, program: Program) -> None:
        """Keep a program for good. Cached programs on the same base then share this copy of it."""
        self.installed.put(program)
        if program.base:
            with contextlib.suppress(OSError):
                self.cached.bases.remove(program.base.digest)

    def require_room(self, size: int, base: str | None = None) -> None:
        """Raise a `DeclinedError` unless the cache may hold a program of `size` bytes.

        Args:
            base: The digest of its base, which takes no room if it is installed.
        """
        size -= self.installed.bases.size(base) if base else 0
        if size > (room := int(self._limits().max_cache_size)):
            raise DeclinedError(
                f"The program has {size:,} bytes, and the device's max-cache-size is {room:,}. "
                "Allow more, or put the program there with `fedet install`."
            )

    def cache(self, program: Program) -> None:
        """Keep a program until its room is needed."""
        self.require_room(program.size, program.base.digest if program.base else None)
        self.cached.put(program)
        self._make_room_for(program)

    def receive_base(self, program: Program, start: int, data: bytes | memoryview) -> int:
        """Take a piece of a cached program's base, and return how many bytes of it are here.

        That is all of them only once the base has been verified. An empty piece starts the
        download, or tells where it stands.
        """
        spec, bases = programs.base_spec(program), self.cached.bases
        if spec is None:
            raise ProgramError(f"A piece of a base came, but {program.digest[:12]} has no base.")
        if not bases.partial(spec.digest).exists() and self.cached.find_base(spec):
            return spec.size
        self.require_room(program.size)
        bases.begin(spec)
        self.cached.touch(program.digest)
        self._make_room_for(program)
        return bases.append(spec, start, data)

    def _make_room_for(self, program: Program) -> None:
        try:
            serving = self._state.latest()
        except FedetError:
            serving = None
        # Applications load the previous program until this one has a global model, so keep both.
        self._trim(program.digest, serving)

    def save_global(
        self, digest: str, tensors: Tensors, method: str, personal: Collection[str], algorithm: str
    ) -> None:
        """Keep a round's global model, and make its program the one that applications load."""
        self._state.save_global(digest, tensors, method, personal, algorithm)
        self.cached.touch(digest)
        self._trim(digest)

    def _trim(self, *keep: str | None) -> None:
        for digest in self.cached.trim(int(self._limits().max_cache_size), keep):
            if digest not in self.installed:
                with contextlib.suppress(OSError):
                    self._state.remove(digest, ["global"])
