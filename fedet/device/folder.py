"""One device, as the folder that holds all that it keeps."""

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedet.aliases import Tensors
from fedet.data.names import Names
from fedet.device.ledger import LedgerFile
from fedet.device.limits import Limits, load_within, with_file
from fedet.device.programs import ProgramStore
from fedet.device.rounds import RoundLog
from fedet.device.state import DiskStore
from fedet.errors import ConfigError, ProgramError, StateError
from fedet.program import Program
from fedet.runtime import Trainer
from fedet.runtime.cache import LoadedProgram


class Release(NamedTuple):
    """A numbered model of a fleet, and the digest of its program."""

    number: int
    program: str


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
        self._read_limits = partial(with_file, limits or Limits(), self.folder / "device.toml")
        # The parts that fedet's client works with. Applications need only the methods below.
        self.state = DiskStore(self.folder / "state")
        self.programs = ProgramStore(self.folder, self._read_limits, self.state)
        self.rounds = RoundLog(self.folder / "rounds.jsonl")
        self.ledger = LedgerFile(self.folder / "ledger.safetensors")
        _ = self.limits

    @property
    def limits(self) -> Limits:
        """The limits as they are now: an edit of `device.toml` holds from the next round."""
        return self._read_limits()

    @property
    def epsilon(self) -> float:
        """The ε that all runs have spent under DP, at the `delta` of the limits."""
        return self.ledger.read().epsilon(self.limits.delta)

    @property
    def release(self) -> Release | None:
        """The release that `latest_model` gives. None if there is none with a number."""
        digest = self.state.latest()
        found = None if digest is None else self.state.read(f"{digest}.global")
        number = found and found[1].get("release")
        return None if digest is None or number is None else Release(number, digest)

    def install(self, program: Program | str | os.PathLike[str]) -> Program:
        """Keep a program for good, so that no server has to send it."""
        program = program if isinstance(program, Program) else load_within(self.limits, program)
        self.programs.admit(program)
        self.programs.install(program)
        return program

    def latest_model(self, digest: str | None = None, *, threads: int | None = None) -> Trainer:
        """The model that an application serves: the last run's result, or the current release.

        It has this device's personal tensors as they were when it came. The trainer is the
        caller's own, and no round changes it.

        Args:
            digest: Which program's. The default is that of the model that came last.
            threads: As for `Trainer`.
        """
        digest = self.state.latest() if digest is None else digest
        found = None if digest is None else self.state.read(f"{digest}.global")
        if digest is None or found is None:
            raise StateError(
                f"{self.folder} has no global model{f' of {digest[:12]}' if digest else ''} yet. "
                "It gets one when a run ends."
            )
        if (program := self.programs.find(digest)) is None:
            raise ProgramError(
                f"The program {digest[:12]} is missing from {self.folder}, or damaged. The next "
                "run brings it again; so does `fedet install`."
            )
        model, info = found
        names = Names.from_json(info.get("names", "{}")) or None
        trainer = Trainer(program, method=info["method"], threads=threads, names=names)
        trainer.load_state_dict(trainer.state_dict() | model | self._own_part(digest, info))
        return trainer

    def keep_model(
        self, program: LoadedProgram, model: Tensors, names: Names, release: int | None
    ) -> None:
        """Make `model` the latest. After a power cut the device has the old one or this, whole."""
        if self.programs.find(program.digest) is None:
            self.programs.cache(program.source)
        info = {"method": program.manifest.method, "names": names.to_json(), "release": release}
        self.programs.save_global(program.digest, model, info)

    def _own_part(self, digest: str, info: dict[str, Any]) -> Tensors:
        """A global model of version 1 lacks the device's own tensors, and names them."""
        stored = (self.state.get(f"{digest}.personal") if info.get("personal") else None) or {}
        own = {name: stored[name] for name in info.get("personal", ()) if name in stored}
        if algorithm := info.get("algorithm"):
            kept, prefix = self.state.get(f"{digest}.algorithm") or {}, f"{algorithm}/personal/"
            own |= {k.removeprefix(prefix): a for k, a in kept.items() if k.startswith(prefix)}
        return own

    def __repr__(self) -> str:
        return f"fedet.Device({str(self.folder)!r})"
