"""Finds a client's program: its own, the one that the server names, or the one on its device."""

import os

from fedet.aliases import Config
from fedet.client.context import NodeContext
from fedet.device import Device, Limits
from fedet.device.limits import admit, load_within
from fedet.device.readiness import require_ready
from fedet.errors import ProgramError
from fedet.program import Program
from fedet.runtime.cache import ProgramLike, as_program
from fedet.wire import delivery
from fedet.wire.config import PROGRAM_KEY

_STORE_KEY = "program"


def find(given: ProgramLike | None, node: NodeContext, device: Device | None) -> Program:
    """The program to run, which the device's limits allow."""
    if device is not None and isinstance(given, str | os.PathLike):
        program = load_within(device.limits, given)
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


def _of_request(named: delivery.ProgramInfo, node: NodeContext, device: Device | None) -> Program:
    """The program that came with the request or an earlier one. If none did, ask for it."""
    limits = Limits() if device is None else device.limits
    size = sum(part.nbytes for part in (node.program or {}).values())
    admit(limits, named.digest, max(named.size, size), named.memory)
    if node.program is not None:
        program = delivery.unpack(named.digest, node.program)
        admit(limits, program.digest, size, program.working_memory)
        if device is None:
            node.store[_STORE_KEY] = node.program
        else:
            device.programs.cache(program)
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
    try:
        return delivery.unpack(digest, node.store.get(_STORE_KEY) or {})
    except ProgramError:
        return None
