"""What the server sends one node between a request and its answer: the program, then its base.

Each request names the program and says how large it is. A client that needs it answers with one
error code, and the server repeats the request with the program attached. The server remembers
nothing, so a late joiner, a damaged cache and a new model are all the same case.

A client that lacks the base answers with the number of bytes that it has, and the server sends the
next piece. Once the client has them all, the server repeats the request.
"""

import functools
import time
import weakref
from dataclasses import replace

import numpy as np

from fedet._version import __version__
from fedet.aliases import Tensors
from fedet.program import Program
from fedet.wire.codes import LOST, Refusal
from fedet.wire.npy import frozen
from fedet.wire.protocol import Envelope, Reply, Request, Terms

_PIECE = 4 * 2**20


class ProgramSender:
    """One run's program, as requests carry it.

    Attributes:
        terms: What each request says of the program.
        base_size: The bytes of the program's base, or 0 if it has none.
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
        # Nodes at the same place share a piece, which lasts only while a request holds it.
        self._pieces = weakref.WeakValueDictionary[int, np.ndarray]()

    def attached_to(self, request: Request) -> Request:
        """`request` once more, with the program up to its base."""
        return replace(request, program=dict(self._files))

    def piece_for(self, request: Request, start: int) -> Request:
        """A request like `request`, with nothing but the base's piece from `start`."""
        assert self._program.base is not None
        if (data := self._pieces.get(start)) is None:
            piece = np.frombuffer(self._program.base.read(start, _PIECE - start % _PIECE), np.uint8)
            data = self._pieces[start] = frozen({"data": piece})["data"]
        return Request(
            stage=request.stage,
            kind=request.kind,
            terms=self.terms.model_copy(update={"base_start": start}),
            piece={"data": data},
            envelope=Envelope(group=request.envelope.group),
        )

    @functools.cached_property
    def _files(self) -> Tensors:
        files = {"pte": self._program.pte, "ptd": self._program.ptd}
        return frozen({k: np.frombuffer(v, np.uint8) for k, v in files.items() if v is not None})


class Detour:
    """One request's detour, for a node that lacks some of its program.

    The program's own part goes once. All the pieces of the base share one `timeout`, so that a
    slow link costs a round no more than that. The node keeps what it got for its next request.
    """

    def __init__(self, request: Request, program: ProgramSender, timeout: float) -> None:
        self._request, self._program, self._timeout = request, program, timeout
        self._has_sent_program = self._awaits_piece = False
        self._deadline: float | None = None
        self._received = 0
        # Enough to start once more, for a node whose earlier pieces prove damaged.
        self._turns_left = 2 * (-(-program.base_size // _PIECE) + 1)

    def next(self, reply: Reply | Refusal) -> tuple[Request, float] | None:
        """What to send after `reply`, and the seconds that it has. None if the detour is over."""
        if isinstance(reply, Refusal) and reply.code == "no-program" and not self._has_sent_program:
            self._has_sent_program, self._awaits_piece = True, False
            return self._program.attached_to(self._request), self._timeout
        received = _base_received(reply)
        if received is None or not self._program.base_size or not self._turns_left:
            return None
        self._received, self._turns_left = received, self._turns_left - 1
        self._awaits_piece = received < self._program.base_size
        if not self._awaits_piece:
            return self._request, self._timeout
        self._deadline = self._deadline or time.monotonic() + self._timeout
        if (left := self._deadline - time.monotonic()) <= 0:
            return None
        return self._program.piece_for(self._request, received), left

    def outcome(self, reply: Reply | Refusal) -> Reply | Refusal:
        """The answer to the request, given the reply after which there was nothing to send."""
        asks_for_more = _base_received(reply) is not None
        if asks_for_more and not self._turns_left:
            return Refusal(
                "The device still asks for the program's base, which it has been sent twice. "
                "Check its storage with `fedet doctor`.",
                "program",
            )
        if self._awaits_piece and (asks_for_more or reply == LOST):
            return Refusal(
                f"{LOST.reason} The device has {self._received:,} of the "
                f"{self._program.base_size:,} bytes of the program's base, and goes on from there "
                "when it is next asked."
            )
        if self._awaits_piece and isinstance(reply, Reply):
            reason = "The client answered a piece of the program's base as if it were a request."
            return Refusal(reason, "program")
        return reply


def _base_received(reply: Reply | Refusal) -> int | None:
    """How many bytes of the base a client has, if that is what its reply says."""
    details = reply.details if isinstance(reply, Reply) else None
    return details.received if details and details.wants == "base" else None
