"""Answers that have come and that the server has yet to read."""

import os
import tempfile
import weakref
from collections import deque
from typing import IO, NamedTuple

from flwr.app import Message

from fedet.server.fleet import Answer
from fedet.wire import packing

_IN_MEMORY = 2


class _OnDisk(NamedTuple):
    request: Message
    file: IO[bytes]
    start: int
    size: int


class Inbox:
    """A queue of answers. When the server falls behind, all but a few wait in a temporary file."""

    def __init__(self) -> None:
        self._answers: deque[Answer | _OnDisk] = deque()
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._answers)

    def put(self, answer: Answer) -> None:
        request, reply = answer.request, answer.reply
        if len(self._answers) < _IN_MEMORY or reply is None or reply.has_error():
            self._answers.append(answer)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="fedet-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, os.SEEK_END)
        size = self._file.write(packing.to_bytes(reply.content))
        self._file.flush()
        self._answers.append(_OnDisk(request, self._file, start, size))

    def take(self) -> Answer:
        answer = self._answers.popleft()
        if isinstance(answer, _OnDisk):
            answer.file.seek(answer.start)
            content = packing.from_bytes(answer.file.read(answer.size), copy=True)
            answer = Answer(answer.request, Message(content, reply_to=answer.request))
        if self._file is not None and not self._answers:
            self._file.truncate(0)
        return answer
