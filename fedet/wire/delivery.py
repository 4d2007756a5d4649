"""How a program gets from a server to a client that lacks it.

Each request names the program and says how large it is. A client that needs it answers with one
error code, and the server repeats the request with the program attached. The server remembers
nothing, so a late joiner, a damaged cache and a new model are all the same case.

A program's base follows in pieces. A client that lacks it answers with another code and the number
of bytes that it has, and the server sends the next piece. Once the client has them all, the server
repeats the request.
"""

import functools
import re
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict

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
_BASE_KEY = "fedet-program-base"
_START_KEY = "fedet-base-start"
RECORD = "fedet-program.v1"
_PIECE_RECORD = "fedet-base.v1"
_PARTS = ("pte", "ptd")
_PIECE = 4 * 2**20
# Flower's own error codes are single digits.
_WANTED, _BASE_WANTED = 404, 206


class ProgramWantedError(ProgramError):
    """The client lacks the request's program, and would take it."""

    code = _WANTED

    def reply(self, request: Message) -> Message:
        return Message(Error(self.code, with_protocol(str(self))), reply_to=request)


class BaseWantedError(ProgramWantedError):
    """The client wants the next piece of the base or, if it has them all, the request again."""

    code = _BASE_WANTED

    def __init__(self, received: int, size: int) -> None:
        super().__init__(f"This client has {received} of the {size} bytes of the program's base.")


class Piece(NamedTuple):
    """Some of a base, from the byte `start`."""

    start: int
    data: bytes | memoryview


@dataclass(frozen=True)
class ProgramInfo:
    """What a request says about its program. The sizes are claims, or 0 if it makes none.

    Attributes:
        size: The bytes of all of it, with any base.
        base: The digest of that base.
    """

    digest: str
    size: int
    memory: int
    base: str | None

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
        base = programs.checked_digest(config[_BASE_KEY]) if _BASE_KEY in config else None
        return cls(programs.checked_digest(config[PROGRAM_KEY]), size, memory, base)


class ProgramSender:
    """The server's side.

    Attributes:
        config: The keys to add to each request's config.
        base_size: The bytes of the program's base, or 0 if it has none.
        piece_count: The messages that it takes.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.config: dict[str, Any] = {
            PROGRAM_KEY: program.digest,
            _SIZE_KEY: program.size,
            _MEMORY_KEY: program.working_memory,
        }
        self.base_size = program.base.size if program.base else 0
        self.piece_count = -(-self.base_size // _PIECE)
        if program.base:
            self.config[_BASE_KEY] = program.base.digest
        # Nodes at the same place share a piece, which lasts only while a message holds it.
        self._pieces = weakref.WeakValueDictionary[int, ArrayRecord]()

    def attached_to(self, request: Message) -> Message:
        """`request` once more, with the program up to its base."""
        content = RecordDict({**request.content, RECORD: self._record})
        return messages.readdressed(request, content)

    def piece_for(self, request: Message, start: int) -> Message:
        """A message to the node of `request`, with nothing but the base's piece from `start`."""
        assert self._program.base is not None
        if (record := self._pieces.get(start)) is None:
            data = self._program.base.read(start, _PIECE - start % _PIECE)
            record = self._pieces[start] = to_record({"data": np.frombuffer(data, np.uint8)})
        config = ConfigRecord(self.config | {_START_KEY: start})
        return messages.readdressed(request, RecordDict({"config": config, _PIECE_RECORD: record}))

    @functools.cached_property
    def _record(self) -> ArrayRecord:
        return to_record(pack(self._program))


def wants_program(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == _WANTED


def base_received(reply: Message) -> int | None:
    """How many bytes of the base a client has, if that is what its reply says."""
    if not reply.has_error() or reply.error.code != _BASE_WANTED:
        return None
    found = re.match(r"This client has ([0-9]{1,18}) ", reply.error.reason or "")
    return int(found[1]) if found else None


def detach(content: RecordDict) -> Tensors | None:
    """Take the program out of a request, which is then as the strategy made it."""
    return _take(content, RECORD, "The program")


def detach_piece(content: RecordDict) -> Piece | None:
    """Take the piece out of a message that brings one."""
    if (arrays := _take(content, _PIECE_RECORD, "The program's base")) is None:
        return None
    start, data = messages.read_config(content).get(_START_KEY), arrays.get("data")
    if not isinstance(start, int) or data is None or (data.dtype, data.ndim) != (np.uint8, 1):
        raise ProgramError(
            f"A piece of a base needs {_START_KEY} and an array of bytes. Leave it to "
            "fedet.server_app."
        )
    return Piece(start, data.data)


def _take(content: RecordDict, name: str, what: str) -> Tensors | None:
    for key in [key for key in content if key.startswith(name.removesuffix("v1"))]:
        record = content.pop(key)
        if key != name or not isinstance(record, ArrayRecord):
            raise ProgramError(
                f"{what} came as {key!r:.40}, and this fedet reads an ArrayRecord named "
                f"{name!r}. Upgrade fedet on the device."
            )
        return from_record(record)
    return None


def pack(program: Program) -> Tensors:
    files = zip(_PARTS, (program.pte, program.ptd), strict=True)
    return {name: np.frombuffer(data, np.uint8) for name, data in files if data is not None}


def unpack(digest: str, packed: Tensors) -> Program:
    """The program in `packed`, if it has `digest`. Any base that it has is an `AbsentBase`."""
    pte, ptd = (packed[name].tobytes() if name in packed else None for name in _PARTS)
    return programs.verified(digest, pte or b"", ptd)
