"""Giving the current release to each device that is online and lacks it, run or no run."""

import functools
import threading
import time
from typing import NamedTuple

from fedet.fleet import flower, releases
from fedet.fleet.devices import Reports
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.fleet.runs import Run
from fedet.server.delivery import give_model
from fedet.server.history import Failure
from fedet.server.superlink import SuperLinkFleet

_MOST_GROUPS = 16  # Each holds a copy of the model.
_TIMEOUT = 6 * 3600
# The pause between two tries for one device doubles, until it joins anew or the release changes.
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 3600


class _Try(NamedTuple):
    occasion: tuple[str, int]
    at: float
    pause: float


class Delivery:
    """The devices that are due at one moment are a group, so that a slow one holds up no other."""

    def __init__(self, hub: Hub, link: Link, reports: Reports) -> None:
        self._hub, self._link, self._reports = hub, link, reports.nodes
        self._fleet: SuperLinkFleet | None = None
        self._groups: dict[threading.Thread, list[int]] = {}
        self._tries: dict[int, _Try] = {}
        self._model_of = functools.lru_cache(1)(lambda run: releases.model_of(Run(hub, run)))

    def step(self) -> None:
        self._groups = {
            thread: nodes for thread, nodes in self._groups.items() if thread.is_alive()
        }
        release = releases.Releases.of(self._hub).served
        if release is None or len(self._groups) == _MOST_GROUPS:
            return
        busy, now = {node for nodes in self._groups.values() for node in nodes}, time.monotonic()
        due = []
        for node, since in self._link.online().items():
            if self._reports[node].release == release.number:
                self._tries.pop(node, None)
            elif node not in busy:
                last, occasion = self._tries.get(node), (since, release.number)
                if last is None or last.occasion != occasion:
                    self._tries[node] = _Try(occasion, now, _FIRST_PAUSE)
                elif now >= last.at + last.pause:
                    self._tries[node] = _Try(occasion, now, min(2 * last.pause, _LONGEST_PAUSE))
                else:
                    continue
                due.append(node)
        if due:
            self._fleet = self._fleet or SuperLinkFleet(self._link.start_run("releases"))
            arguments = self._fleet, due, self._model_of(release.run), release.number
            self._groups[thread := threading.Thread(target=self._give, args=arguments)] = due
            thread.daemon = True
            thread.start()

    def _give(
        self, fleet: SuperLinkFleet, nodes: list[int], model: releases.Model, number: int
    ) -> None:
        try:
            answers = give_model(
                fleet, nodes, model.program, model.arrays, timeout=_TIMEOUT,
                table_names=model.names, algorithm=model.algorithm, release=number,
            )  # fmt: skip
        except flower.RunNotRunningException:  # `flwr stop` has ended it.
            self._fleet = None
            return
        for node, answer in answers.items():
            if not isinstance(answer, Failure):
                self._reports[node].release = number
                self._reports[node].version = answer.version[:40]
            elif answer.code != "lost":  # Otherwise it was slower than its group, or is offline.
                self._reports[node].complain(f"It did not take release {number}. {answer.reason}")
