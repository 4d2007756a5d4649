"""The messages by which a program gets to a client that lacks it.

Each request names the program and says how large it is. A client that needs it answers with one
error code, and the server repeats the request with the program attached. The server remembers
nothing, so a late joiner, a damaged cache and a new model are all the same case.

A program's base follows in pieces. A client that lacks it answers with the number of bytes that it
has, and the server sends the next piece. Once the client has them all, the server repeats the
request.
"""

import functools
import weakref

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedet._version import __version__
from fedet.aliases import Tensors
from fedet.errors import ProgramError
from fedet.program import Program
from fedet.wire import messages
from fedet.wire.arrays import from_record, to_record
from fedet.wire.codes import code_of
from fedet.wire.flower import content_of
from fedet.wire.protocol import Piece, Terms

RECORD = "fedet-program.v1"
_PIECE_RECORD = "fedet-base.v1"
_PIECE = 4 * 2**20


class ProgramSender:
    """The server's side.

    Attributes:
        terms: What each request says of the program.
        base_size: The bytes of the program's base, or 0 if it has none.
        piece_count: The messages that it takes.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self.terms = Terms(
            version=__version__,
            program=program.digest,
            program_size=program.size,
            program_memory=program.working_memory,
            program_base=program.base.digest if program.base else None,
        )
        self.base_size = program.base.size if program.base else 0
        self.piece_count = -(-self.base_size // _PIECE)
        # Nodes at the same place share a piece, which lasts only while a message holds it.
        self._pieces = weakref.WeakValueDictionary[int, ArrayRecord]()

    def attached_to(self, request: Message) -> Message:
        """`request` once more, with the program up to its base."""
        content = content_of({**request.content, RECORD: self._record})
        return messages.readdressed(request, content)

    def piece_for(self, request: Message, start: int) -> Message:
        """A message to the node of `request`, with nothing but the base's piece from `start`."""
        assert self._program.base is not None
        if (record := self._pieces.get(start)) is None:
            data = self._program.base.read(start, _PIECE - start % _PIECE)
            record = self._pieces[start] = to_record({"data": np.frombuffer(data, np.uint8)})
        config = ConfigRecord(self.terms.model_copy(update={"base_start": start}).as_config())
        return messages.readdressed(request, content_of({"config": config, _PIECE_RECORD: record}))

    @functools.cached_property
    def _record(self) -> ArrayRecord:
        files = {"pte": self._program.pte, "ptd": self._program.ptd}
        return to_record({k: np.frombuffer(v, np.uint8) for k, v in files.items() if v is not None})


def wants_program(reply: Message) -> bool:
    return reply.has_error() and code_of(reply.error.code) == "no-program"


def base_received(reply: Message) -> int | None:
    """How many bytes of the base a client has, if that is what its reply says."""
    record = reply.content.get(messages.DETAILS) if reply.has_content() else None
    if record is None or record.get("wants") != "base":
        return None
    received = record.get("received", 0)
    return received if isinstance(received, int) and received >= 0 else None


def detach(content: RecordDict, terms: Terms) -> tuple[Tensors | None, Piece | None]:
    """Take any program, and any piece of a base, out of a request."""
    found = {}
    for key in [key for key in content if key.startswith(("fedet-program.", "fedet-base."))]:
        record = content.pop(key)
        if key not in (RECORD, _PIECE_RECORD) or not isinstance(record, ArrayRecord):
            raise ProgramError(
                f"The program came as {key!r:.40}, which this fedet cannot read. Upgrade fedet on "
                "the device.",
                code="old-device",
            )
        found[key] = from_record(record)
    if _PIECE_RECORD not in found:
        return found.get(RECORD), None
    data = found[_PIECE_RECORD].get("data")
    if terms.base_start is None or data is None or (data.dtype, data.ndim) != (np.uint8, 1):
        raise ProgramError(
            "A piece of a base needs fedet-base-start and an array of bytes. Leave it to "
            "fedet.server_app."
        )
    return found.get(RECORD), Piece(terms.base_start, data.data)
