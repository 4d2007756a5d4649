"""What a long export is doing."""

import sys
import time

_QUIET_SECONDS = 5


class Progress:
    """A line on standard error for each stage of an export that ``is_large``.

    Any other has them only on a terminal, and once it has taken long.
    """

    def __init__(self, *, is_large: bool, shown: bool) -> None:
        self._start, self._shown, self._is_large = time.monotonic(), shown, is_large

    def stage(self, text: str) -> None:
        is_slow = time.monotonic() - self._start >= _QUIET_SECONDS
        if self._is_large or (is_slow and sys.stderr.isatty()):
            self.say(text)

    def say(self, text: str) -> None:
        if self._shown:
            print(f"export {time.monotonic() - self._start:3.0f} s  {text}", file=sys.stderr)
