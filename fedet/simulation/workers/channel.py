"""Python objects over a socket pair, between a worker and the process that started it."""

import contextlib
import pickle
import socket
from collections.abc import Callable
from typing import Any

_BUFFER_BYTES = 1 << 22  # With room for a whole reply, its sender need not wait for its reader.
_LONGEST_WAIT = 2e6  # The system call takes milliseconds, in 32 bits.


class Channel:
    """One end of the pair. `multiprocessing`'s would copy each array three times more.

    A call raises `TimeoutError` if it waits too long, and `EOFError` once either end is closed.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` made of it.
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._socket, self._reader = end, end.makefile("rb")

    def wait_at_most(self, seconds: float) -> None:
        self._socket.settimeout(min(seconds, _LONGEST_WAIT))

    def send(self, value: object) -> None:
        self._call(self._socket.sendall, pickle.dumps(value, protocol=5))

    def receive(self) -> Any:
        return self._call(pickle.load, self._reader)

    def close(self) -> None:
        """Wakes a thread that is waiting in `receive`."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()

    @staticmethod
    def _call(function: Callable[[Any], Any], argument: object) -> Any:
        try:
            return function(argument)
        except TimeoutError:
            raise
        except (OSError, ValueError, pickle.UnpicklingError) as error:
            raise EOFError(str(error)) from error
