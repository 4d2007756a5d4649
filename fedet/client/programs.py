"""Finds a client's program: its own, the one that the server names, or the one on its device."""

import os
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
from fedet.errors import ProgramError
from fedet.program import Program
from fedet.program.file import weights_beside
from fedet.runtime import cache
from fedet.runtime.cache import ProgramLike, as_program
from fedet.wire import delivery
from fedet.wire.config import PROGRAM_KEY

_STORE_KEY = "program"
_DIGEST = "digest"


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


def _of_file(path: str | os.PathLike[str], device: Device | None) -> Program:
    files = [Path(file) for file in (path, weights_beside(path)) if file is not None]
    return read_once(
        files, lambda: as_program(path) if device is None else load_within(device.limits, path)
    )


def _of_request(named: delivery.ProgramInfo, node: NodeContext, device: Device | None) -> Program:
    """The program that came with the request or an earlier one. If none did, ask for it."""
    limits = Limits() if device is None else device.limits
    size = sum(part.nbytes for part in (node.program or {}).values())
    admit(limits, named.digest, max(named.size, size), named.memory)
    if node.program is not None:
        program = delivery.unpack(named.digest, node.program)
        admit(limits, program.digest, size, program.working_memory)
        if device is None:
            node.store[_STORE_KEY] = node.program | {_DIGEST: _as_array(program.digest)}
        else:
            device.programs.cache(program)
        node.program = None  # Its memory is free before the training needs any.
        return program
    if kept := _kept(named.digest, node, device):
        return kept
    if device is not None:
        device.programs.require_room(named.size)
        require_ready(limits)
    raise delivery.ProgramWantedError(
        f"This client lacks the program {named.digest[:12]}. Run fedet.server_app, which sends "
        "it, or put it on the device with `fedet install`."
    )


def _kept(digest: str, node: NodeContext, device: Device | None) -> Program | None:
    if device is not None:
        return device.programs.find(digest)
    stored = node.store.get(_STORE_KEY) or {}
    if np.array_equal(stored.get(_DIGEST, ()), _as_array(digest)) and (found := cache.find(digest)):
        return found
    try:
        return delivery.unpack(digest, stored)
    except ProgramError:
        return None


def _as_array(digest: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest), np.uint8)
