"""When a node waits, for how long, and how it is told to stop."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator

_FIRST_RETRY, _LONGEST_RETRY = 0.5, 20.0
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 20.0
_GRACE_SECONDS = 10

_random = random.SystemRandom()  # If an app seeded this, all nodes would call at once.


def jittered(seconds: float) -> float:
    """Between a half and all of `seconds`."""
    return seconds * _random.uniform(0.5, 1.0)


def retry_pause(failures: int) -> float:
    return jittered(min(_FIRST_RETRY * 2 ** min(failures - 1, 16), _LONGEST_RETRY))


def poll_pause(quiet_for: float, last_poll: float) -> float:
    """The seconds until the next look for a request.

    One request soon follows another, so the pause grows with the time since the last. It also
    grows with the time that a look takes, which is how a busy SuperLink slows all its nodes.
    """
    return jittered(min(max(quiet_for / 6, min(4 * last_poll, 3.0), _SHORTEST_POLL), _LONGEST_POLL))


class Stopped(KeyboardInterrupt):
    """The node was told to stop. An app's `except Exception` does not catch this."""


class Shutdown:
    """SIGTERM and SIGINT. They interrupt waits and the app, and let a transfer finish."""

    def __init__(self) -> None:
        self.requested = self._interruptible = False

    def listen(self) -> None:
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)

    def check(self) -> None:
        if self.requested:
            raise Stopped

    def sleep(self, seconds: float) -> None:
        """Any thread may call this. A signal handler cannot safely set a `threading.Event`."""
        end = time.monotonic() + seconds
        while not self.requested and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))
        self.check()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        self._interruptible = True
        try:
            self.check()
            yield
        finally:
            self._interruptible = False

    def _on_signal(self, *_: object) -> None:
        if not self.requested:
            self.requested = True
            # A call over a dead network could hang. Exiting is safe, since writes are atomic.
            signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
            signal.alarm(_GRACE_SECONDS)
        if self._interruptible:
            raise Stopped
