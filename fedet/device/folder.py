"""One device, as the folder that holds all that it keeps."""

import os
from collections.abc import Collection
from pathlib import Path

from fedet.aliases import Tensors
from fedet.device import programs
from fedet.device.limits import Limits, admit, load_within, with_file
from fedet.device.programs import Shelf
from fedet.device.state import DiskStore
from fedet.errors import ConfigError, DeclinedError, FedetError, ProgramError, StateError
from fedet.program import Program
from fedet.runtime import Trainer


class Device:
    """A device's limits, programs and state, kept in one folder.

    Building one writes nothing. Any number of processes may read the folder while one node
    trains from it.

    Args:
        folder: Where the device keeps things. The owner's limits are in its `device.toml`.
        limits: Limits to apply where that file sets none.
    """

    def __init__(self, folder: str | os.PathLike[str], *, limits: Limits | None = None) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise ConfigError(f"A device needs the path of a folder, not {folder!r:.80}.")
        if limits is not None and not isinstance(limits, Limits):
            raise ConfigError(f"limits is {limits!r:.80}, but must be a fedet.Limits.")
        try:
            self.folder = Path(folder).expanduser().resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(f"Cannot find {folder!r:.80} ({error}). Check the path.") from error
        if os.path.isfile(self.folder):  # noqa: PTH113 - Path.is_file raises on a closed folder.
            raise ConfigError(f"{self.folder} is a file. Name the device's folder.")
        self._defaults = limits or Limits()
        self._installed = Shelf(self.folder / "installed")
        self._cache = Shelf(self.folder / "cache")
        self._state = DiskStore(self.folder / "state")
        _ = self.limits

    @property
    def limits(self) -> Limits:
        """The limits as they are now: an edit of `device.toml` holds from the next round."""
        return with_file(self._defaults, self.folder / "device.toml")

    def install(self, program: Program | str | os.PathLike[str]) -> Program:
        """Keep a program for good, so that no server has to send it."""
        program = program if isinstance(program, Program) else load_within(self.limits, program)
        self._admit(program)
        self._installed.put(program)
        return program

    def latest_model(self, digest: str | None = None, *, threads: int | None = None) -> Trainer:
        """The latest global model with this device's personal tensors, ready to `predict`.

        The trainer is the caller's own, and later rounds do not change it.

        Args:
            digest: Which program's. The default is that of the latest round.
            threads: As for `Trainer`.
        """
        digest = self._state.latest() if digest is None else digest
        found = None if digest is None else self._state.read(f"{digest}.global")
        if digest is None or found is None:
            raise StateError(
                f"{self.folder} has no global model{f' of {digest[:12]}' if digest else ''} yet. "
                "It gets one in its first round."
            )
        if (program := self._find(digest)) is None:
            raise ProgramError(
                f"The program {digest[:12]} is missing from {self.folder}, or damaged. The next "
                "round brings it again; so does `fedet install`."
            )
        sent, info = found
        trainer = Trainer(program, method=info["method"], threads=threads)
        stored = (self._state.get(f"{digest}.personal") if info["personal"] else None) or {}
        personal = {name: stored[name] for name in info["personal"] if name in stored}
        trainer.load_state_dict(trainer.state_dict() | sent | personal)
        return trainer

    def _admit(self, program: Program) -> None:
        admit(self.limits, program.digest, programs.size(program), program.working_memory)

    def _find(self, digest: str) -> Program | None:
        return self._installed.get(digest) or self._cache.get(digest)

    def _only_installed(self) -> Program:
        """The program to run when no server names one."""
        digests = self._installed.digests()
        if len(digests) != 1:
            raise ProgramError(
                f"The server names no program, and {self._installed.folder} has {len(digests)}. "
                "Leave exactly one there with `fedet install`, or run fedet.server_app."
            )
        if (program := self._installed.get(digests[0])) is None:
            raise ProgramError(
                f"The program {digests[0][:12]} in {self._installed.folder} is damaged. "
                "Install it again."
            )
        return program

    def _require_room(self, size: int) -> None:
        if size > (room := int(self.limits.max_cache_size)):
            raise DeclinedError(
                f"The program has {size:,} bytes, and the device's max-cache-size is {room:,}. "
                "Allow more, or put the program there with `fedet install`."
            )

    def _cache_program(self, program: Program) -> None:
        self._require_room(programs.size(program))
        self._cache.put(program)
        try:
            serving = self._state.latest()
        except FedetError:
            serving = None
        # An application may still load the last program, until this one has a model.
        self._trim(program.digest, serving)

    def _save_global(
        self, digest: str, tensors: Tensors, method: str, personal: Collection[str]
    ) -> None:
        self._state.save_global(digest, tensors, method, personal)
        self._cache.touch(digest)
        self._trim(digest)

    def _trim(self, *keep: str | None) -> None:
        for digest in self._cache.trim(int(self.limits.max_cache_size), keep):
            if digest not in self._installed:
                self._state.remove_global(digest)

    def __repr__(self) -> str:
        return f"fedet.Device({str(self.folder)!r})"
