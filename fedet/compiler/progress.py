"""What a long export is doing."""

import sys
import time

_QUIET_SECONDS = 5
_LARGE = 10_000_000


class Progress:
    """A line on standard error for each stage. A small model has none until it has taken long."""

    def __init__(self, weights: int, *, shown: bool) -> None:
        self._start, self._shown = time.monotonic(), shown
        self._quiet = 0 if weights > _LARGE else _QUIET_SECONDS

    def stage(self, text: str) -> None:
        if time.monotonic() - self._start >= self._quiet:
            self.say(text)

    def say(self, text: str) -> None:
        if self._shown:
            print(f"export {time.monotonic() - self._start:3.0f} s  {text}", file=sys.stderr)
