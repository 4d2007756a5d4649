"""What the server sends one node between a request and its answer: the program, then its base."""

import time

from flwr.app import Message

from fedet.wire import messages
from fedet.wire.delivery import ProgramSender, base_received, wants_program


class Detour:
    """One request's detour, for a node that lacks some of its program.

    The program's own part goes once. All the pieces of the base share one `timeout`, so that a
    slow link costs a round no more than that. The node keeps what it got for its next request.

    Attributes:
        request: As the strategy made it.
    """

    def __init__(self, request: Message, program: ProgramSender, timeout: float) -> None:
        self.request, self._program, self._timeout = request, program, timeout
        self._has_sent_program = self._awaits_piece = False
        self._deadline: float | None = None
        self._received = 0
        # Enough to start once more, for a node whose earlier pieces prove damaged.
        self._turns_left = 2 * (program.piece_count + 1)

    def next(self, reply: Message | None) -> tuple[Message, float] | None:
        """What to send after `reply`, and the seconds that it has. None if the detour is over."""
        if reply is None:
            return None
        if wants_program(reply) and not self._has_sent_program:
            self._has_sent_program, self._awaits_piece = True, False
            return self._program.attached_to(self.request), self._timeout
        received = base_received(reply)
        if received is None or not self._program.base_size or not self._turns_left:
            return None
        self._received, self._turns_left = received, self._turns_left - 1
        self._awaits_piece = received < self._program.base_size
        if not self._awaits_piece:
            return messages.readdressed(self.request, self.request.content), self._timeout
        self._deadline = self._deadline or time.monotonic() + self._timeout
        if (left := self._deadline - time.monotonic()) <= 0:
            return None
        return self._program.piece_for(self.request, received), left

    def outcome(self, reply: Message | None) -> Message | None:
        """The answer to `request`, given the reply after which there was nothing to send."""
        code = "program"
        asks_for_more = reply is not None and base_received(reply) is not None
        if asks_for_more and not self._turns_left:
            reason = (
                "The device still asks for the program's base, which it has been sent twice. "
                "Check its storage with `fedet doctor`."
            )
        elif not self._awaits_piece:
            return reply
        elif reply is None or asks_for_more:
            code = "lost"
            reason = (
                f"No reply came in time. The device has {self._received:,} of the "
                f"{self._program.base_size:,} bytes of the program's base, and goes on from there "
                "when it is next asked."
            )
        elif reply.has_error():
            return reply
        else:
            reason = "The client answered a piece of the program's base as if it were a request."
        return messages.error_reply(self.request, reason, code)
