"""Finds a client's program: its own, the one that the server names, or the one on its device."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from flwr.app import Context

from fedet.aliases import Config
from fedet.client.context import NodeContext
from fedet.client.store import ContextStore
from fedet.device import Device, Limits
from fedet.device.limits import admit, load_within
from fedet.device.programs import read_once
from fedet.device.readiness import require_ready
from fedet.errors import DeclinedError, ProgramError
from fedet.program import Program
from fedet.program.base import Base
from fedet.program.file import weights_beside, with_base
from fedet.runtime import cache
from fedet.runtime.cache import ProgramLike, as_program
from fedet.wire import delivery
from fedet.wire.config import PROGRAM_KEY

_STORE_KEY = "program"
_DIGEST = "digest"
_lent: ContextVar[Base | None] = ContextVar("lent", default=None)


def find(given: ProgramLike | None, node: NodeContext, device: Device | None) -> Program:
    """The program to run, which the device's limits allow."""
    if isinstance(given, str | os.PathLike):
        program = _of_file(given, device)
    elif given is not None:
        program = as_program(given)
    elif (named := delivery.ProgramInfo.read(node.config)) is not None:
        program = _of_request(named, node, device)
    elif device is not None:
        program = device.programs.only_installed()
    else:
        raise ProgramError(
            "This client has no program. Give it one, or build it inside the client_fn of "
            "fedet.client_app and run fedet.server_app, which sends its own."
        )
    if device is not None:
        device.programs.admit(program)
    return program


def require_same(digest: str, config: Config) -> None:
    if (wanted := config.get(PROGRAM_KEY, digest)) != digest:
        raise ProgramError(
            f"The server trains the program with digest {str(wanted)[:12]}, but this client "
            f"has {digest[:12]}. Give both the same .pte file."
        )


def forget(context: Context) -> None:
    """Drop the program that a node with no device keeps in its `context.state`."""
    context.state.pop(ContextStore.PREFIX + _STORE_KEY, None)


@contextlib.contextmanager
def lending(base: Base | None) -> Iterator[None]:
    """Let nodes with no device use `base` in the block. Simulated nodes get the server's."""
    token = _lent.set(base)
    try:
        yield
    finally:
        _lent.reset(token)


def _of_file(path: str | os.PathLike[str], device: Device | None) -> Program:
    files = [Path(file) for file in (path, weights_beside(path)) if file is not None]
    return read_once(
        files, lambda: as_program(path) if device is None else load_within(device.limits, path)
    )


def _of_request(named: delivery.ProgramInfo, node: NodeContext, device: Device | None) -> Program:
    """The program that came with the request or earlier ones. If some of it did not, ask for it."""
    limits = Limits() if device is None else device.limits
    size = sum(part.nbytes for part in (node.program or {}).values())
    if device is None and named.base is not None:
        _lent_base(named.base)  # A refusal comes before anything is sent.
    admit(limits, named.digest, max(named.size, size), named.memory)
    if node.program is not None:
        program = delivery.unpack(named.digest, node.program)
        admit(limits, program.digest, program.size, program.working_memory)
        if device is None:
            node.store[_STORE_KEY] = node.program | {_DIGEST: _as_array(program.digest)}
        else:
            device.programs.cache(program)
        node.program = None  # Its memory is free before the training needs any.
        if program.base is None:
            return program
    if node.piece is None and (kept := _kept(named.digest, node, device)):
        return kept
    if device is not None:
        _ask_for_base(named.digest, node.piece, device)
        device.programs.require_room(named.size, named.base)
        require_ready(limits)
    raise delivery.ProgramWantedError(
        f"This client lacks the program {named.digest[:12]}. Run fedet.server_app, which sends "
        "it, or put it on the device with `fedet install`."
    )


def _ask_for_base(digest: str, piece: delivery.Piece | None, device: Device) -> None:
    """If only the program's base is missing, store any piece that came and ask for the next."""
    program = device.programs.cached.own_part(digest)
    if program is None or program.base is None:
        return
    device.programs.admit(program)
    received = device.programs.receive_base(program, *(piece or delivery.Piece(0, b"")))
    require_ready(device.limits)
    raise delivery.BaseWantedError(received, program.base.size)


def _kept(digest: str, node: NodeContext, device: Device | None) -> Program | None:
    if device is not None:
        return device.programs.find(digest)
    stored = node.store.get(_STORE_KEY) or {}
    if np.array_equal(stored.get(_DIGEST, ()), _as_array(digest)) and (found := cache.find(digest)):
        return found
    try:
        program = delivery.unpack(digest, stored)
    except ProgramError:
        return None
    if program.base is None:
        return program
    return with_base(program.pte, program.ptd, _lent_base(program.base.digest))


def _lent_base(digest: str) -> Base:
    if (base := _lent.get()) is None or base.digest != digest:
        raise DeclinedError(
            "The program has a base of frozen weights, which a node keeps on disk, and this one "
            "has no device folder. Start `fedet node` with --device FOLDER, or a SuperNode with "
            "--node-config 'fedet-device=\"FOLDER\"'."
        )
    return base


def _as_array(digest: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest), np.uint8)
