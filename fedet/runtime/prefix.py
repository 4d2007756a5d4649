"""Keeping what a program's frozen first layers make of each example, for a `fit`'s later epochs."""

import numpy as np

from fedet.program.manifest import PREFIX, REST
from fedet.runtime.session import Session


class Features:
    """The prefix's result for each of some examples, worked out when it is first asked for."""

    def __init__(self, session: Session, examples: int, width: int) -> None:
        self._session = session
        self._values = np.empty((examples, width), np.float32)
        self._known = np.zeros(examples, bool)

    @classmethod
    def within(cls, session: Session, examples: int, most_bytes: int) -> "Features | None":
        """None unless the program has a prefix, and all that this needs fits in ``most_bytes``."""
        if PREFIX not in (methods := session.methods):
            return None
        width = methods[PREFIX].outputs[0].shape[1]  # type: ignore[union-attr]
        size = 4 * examples * width + methods[PREFIX].arena_bytes + methods[REST].arena_bytes
        return cls(session, examples, width) if size <= most_bytes else None

    def of(self, rows: np.ndarray, batch: list[np.ndarray]) -> np.ndarray:
        """Those of the examples with the numbers ``rows``, which ``batch`` holds."""
        if not self._known[rows].all():
            self._values[rows], self._known[rows] = self._session.prefix(batch), True
        return self._values[rows]
