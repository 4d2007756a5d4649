"""The client manager that a legacy strategy is given."""

import math
import random
from collections.abc import Sequence
from typing import Any

from flwr.server import SimpleClientManager
from flwr.serverapp import Grid

from fedet.errors import FedetError
from fedet.server.flower.grid import StrategyGrid
from fedet.server.nodes import wait_for_nodes
from fedet.wire.flower import GridClientProxy


class Clients(SimpleClientManager):
    """The grid's nodes in a fixed order, so that a seed decides who is sampled.

    Only a strategy that looks at all the clients pays for a proxy of each.
    """

    def __init__(self, grid: Grid, bounded: StrategyGrid, timeout: float) -> None:
        self._grid, self._bounded, self._timeout = grid, bounded, timeout
        self._proxies: dict[int, Any] = {}
        self._online: Sequence[int] = []
        self._listed: Sequence[int] = []
        super().__init__()

    def __len__(self) -> int:
        self._online = self._bounded.online()
        return len(self._online)

    @property
    def clients(self) -> dict[str, Any]:
        if self._listed != self._online:
            self._listed = self._online
            self._clients = {str(node): self._proxy(node) for node in self._online}
        return self._clients

    @clients.setter
    def clients(self, clients: dict[str, Any]) -> None:
        self._clients = clients

    def all(self) -> dict[str, Any]:
        self._online = self._bounded.online()
        return self.clients

    def sample(
        self, num_clients: int, min_num_clients: int | None = None, criterion: Any = None
    ) -> list[Any]:
        """The clients that Flower's own manager would draw."""
        if criterion is not None:
            return super().sample(num_clients, min_num_clients, criterion)
        self.wait_for(num_clients if min_num_clients is None else min_num_clients)
        if num_clients > len(self._online):
            return []
        return list(map(self._proxy, random.sample(self._online, num_clients)))

    def wait_for(self, num_clients: int, timeout: float | None = None) -> bool:
        """False if the strategy's own `timeout` ends first. The end of the run's is an error."""
        is_own = timeout is not None and timeout < (self._timeout or math.inf)
        seconds = min(self._timeout, math.inf if timeout is None else timeout)
        try:
            self._online = wait_for_nodes(self._grid, num_clients, seconds)
        except FedetError:
            if not is_own:
                raise
            return len(self) >= num_clients
        self._bounded.restart()
        return True

    def _proxy(self, node: int) -> Any:
        if node not in self._proxies:
            self._proxies[node] = GridClientProxy(node, self._bounded, self._grid.run.run_id)
        return self._proxies[node]
