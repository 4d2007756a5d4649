"""How a program gets from a server to a client that lacks it.

Each request names the program and says how large it is. A client that needs it answers with one
error code, and the server repeats the request with the program attached. The server remembers
nothing, so a late joiner, a damaged cache and a new model are all the same case.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Error, Message, RecordDict

from fedet.aliases import Config, Tensors
from fedet.device import programs
from fedet.errors import ProgramError
from fedet.program import Program
from fedet.wire import messages
from fedet.wire.arrays import from_record, to_record
from fedet.wire.config import PROGRAM_KEY
from fedet.wire.details import with_protocol

_SIZE_KEY = "fedet-program-size"
_MEMORY_KEY = "fedet-program-memory"
RECORD = "fedet-program.v1"
_PARTS = ("pte", "ptd")
# Flower's own error codes are single digits.
_WANTED = 404


class ProgramWantedError(ProgramError):
    """The client lacks the request's program, and would take it."""

    def reply(self, request: Message) -> Message:
        return Message(Error(_WANTED, with_protocol(str(self))), reply_to=request)


@dataclass(frozen=True)
class ProgramInfo:
    """What a request says about its program. The sizes are claims, or 0 if it makes none."""

    digest: str
    size: int
    memory: int

    @classmethod
    def read(cls, config: Config) -> "ProgramInfo | None":
        if PROGRAM_KEY not in config:
            return None
        size, memory = (config.get(key, 0) for key in (_SIZE_KEY, _MEMORY_KEY))
        if not isinstance(size, int) or not isinstance(memory, int):
            raise ProgramError(
                f"{_SIZE_KEY} is {size!r:.40} and {_MEMORY_KEY} is {memory!r:.40}, but both must "
                "be numbers of bytes. Leave them to fedet.server_app."
            )
        return cls(programs.checked_digest(config[PROGRAM_KEY]), size, memory)


class ProgramSender:
    """The server's side.

    Attributes:
        config: The keys to add to each request's config.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.config: dict[str, Any] = {
            PROGRAM_KEY: program.digest,
            _SIZE_KEY: programs.size(program),
            _MEMORY_KEY: program.working_memory,
        }

    def attached_to(self, request: Message) -> Message:
        """`request` once more, with the program."""
        content = RecordDict({**request.content, RECORD: self._record})
        return messages.readdressed(request, content)

    @functools.cached_property
    def _record(self) -> ArrayRecord:
        return to_record(pack(self._program))


def wants_program(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == _WANTED


def detach(content: RecordDict) -> Tensors | None:
    """Take the program out of a request, which is then as the strategy made it."""
    for key in [key for key in content if key.startswith("fedet-program.")]:
        record = content.pop(key)
        if key != RECORD or not isinstance(record, ArrayRecord):
            raise ProgramError(
                f"The program came as {key!r:.40}, and this fedet reads an ArrayRecord named "
                f"{RECORD!r}. Upgrade fedet on the device."
            )
        return from_record(record)
    return None


def pack(program: Program) -> Tensors:
    files = zip(_PARTS, programs.parts(program), strict=False)
    return {name: np.frombuffer(data, np.uint8) for name, data in files}


def unpack(digest: str, packed: Tensors) -> Program:
    """The program in `packed`, if it has `digest`."""
    pte, ptd = (packed[name].tobytes() if name in packed else None for name in _PARTS)
    return programs.verified(digest, pte or b"", ptd)
