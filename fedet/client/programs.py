"""Finds a client's program: its own, the one that the server names, or the one on its device."""

import os
from pathlib import Path

import numpy as np

from fedet.client.node import Node
from fedet.device import Device, Limits
from fedet.device.limits import admit, load_within
from fedet.device.programs import read_once, verified
from fedet.device.readiness import require_ready
from fedet.errors import DeclinedError, ProgramError
from fedet.program import Program
from fedet.program.file import weights_beside
from fedet.runtime import cache
from fedet.runtime.cache import ProgramLike, as_program
from fedet.wire.codes import CODES
from fedet.wire.protocol import Request, WantsError


def find(given: ProgramLike | None, node: Node, device: Device | None) -> Program:
    """The program to run, which the device's limits allow."""
    if isinstance(given, str | os.PathLike):
        program = _of_file(given, device)
    elif given is not None:
        program = as_program(given)
    elif (digest := node.request.terms.program) is not None:
        program = _of_request(digest, node.request, device)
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


def _of_file(path: str | os.PathLike[str], device: Device | None) -> Program:
    files = [Path(file) for file in (path, weights_beside(path)) if file is not None]
    return read_once(
        files, lambda: as_program(path) if device is None else load_within(device.limits, path)
    )


def _of_request(digest: str, request: Request, device: Device | None) -> Program:
    """The program that came with the request or earlier ones. If some of it did not, ask for it.

    A simulated node has no folder, and shares the programs that its process has loaded.
    """
    limits, terms = Limits() if device is None else device.limits, request.terms
    if device is None and (loaded := cache.find(digest)):
        return loaded
    if device is None and terms.program_base:
        raise DeclinedError(
            "The program has a base of frozen weights, which a node keeps on disk, and this "
            "simulated one has no folder. Give its client the program, or a device=."
        )
    size = sum(part.nbytes for part in request.program.values())
    admit(limits, digest, max(terms.program_size, size), terms.program_memory)
    if request.program:
        files = {name: part.tobytes() for name, part in request.program.items()}
        request.program.clear()  # Its memory is free before the training needs any.
        program = verified(digest, files.get("pte", b""), files.get("ptd"))
        admit(limits, digest, program.size, program.working_memory)
        if device is not None:
            device.programs.cache(program)
        if program.base is None:
            return program
    if device is not None:
        if not request.piece and (kept := device.programs.find(digest)):
            return kept
        _ask_for_base(digest, request, device)
        device.programs.require_room(terms.program_size, terms.program_base)
        require_ready(limits)
    raise ProgramError(CODES["no-program"].words, code="no-program")


def _ask_for_base(digest: str, request: Request, device: Device) -> None:
    """If only the program's base is missing, store any piece that came and ask for the next."""
    program = device.programs.cached.own_part(digest)
    if program is None or program.base is None:
        return
    device.programs.admit(program)
    start, data = request.terms.base_start or 0, request.piece.get("data", np.empty(0, np.uint8))
    received = device.programs.receive_base(program, start, data.tobytes())
    require_ready(device.limits)
    raise WantsError("base", received=received)
