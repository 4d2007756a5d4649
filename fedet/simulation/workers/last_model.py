"""Spares a worker the request that it already has, so that it gets a round's model once."""

from collections.abc import Sequence
from typing import Any

from fedet.simulation.jobs import Job


class LastModel:
    """The request of the last job. The sender and the worker each keep one."""

    def __init__(self) -> None:
        self._request: Any = None

    def left_out_of(self, jobs: Sequence[Job]) -> list[Job]:
        """`jobs`, with nothing for a request that repeats."""
        last, self._request = self._request, jobs[-1].request
        return [job._replace(request=b"") if job.request is last else job for job in jobs]

    def put_into(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs that `left_out_of` was given."""
        jobs = [job if job.request else job._replace(request=self._request) for job in jobs]
        self._request = jobs[-1].request
        return jobs
