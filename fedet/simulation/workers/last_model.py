"""Spares a worker the arrays that it already has, so that it gets a round's model once."""

from collections.abc import Callable, Sequence
from typing import Any

from fedet.simulation.codec import Body, Packet
from fedet.simulation.grid import Job


class LastModel:
    """The arrays of the last request that had any. The sender and the worker each keep one."""

    def __init__(self) -> None:
        self._arrays: Any = ()

    def left_out_of(self, jobs: Sequence[Job]) -> list[Job]:
        """`jobs`, with None for the arrays that repeat."""
        return self._with_arrays(jobs, lambda arrays: None if arrays == self._arrays else arrays)

    def put_into(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs that `left_out_of` was given."""
        return self._with_arrays(jobs, lambda arrays: self._arrays if arrays is None else arrays)

    def _with_arrays(self, jobs: Sequence[Job], change: Callable[[Any], Any]) -> list[Job]:
        changed, old, new = [], None, Body()
        for job in jobs:
            head, body = job.message
            if body is not old:  # Jobs that shared a body still do.
                old = body
                new = body if body.arrays == () else body._replace(arrays=change(body.arrays))
                self._arrays = body.arrays or self._arrays
            changed.append(job._replace(message=Packet(head, new)))
        return changed
