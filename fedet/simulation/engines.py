"""From `engine` and `workers` to a grid whose workers are running."""

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from fedet.checks import whole
from fedet.errors import ConfigError, FedetWarning
from fedet.simulation.clients import Clients
from fedet.simulation.grid import LocalGrid
from fedet.simulation.workers.pool import Pool, WorkerError
from fedet.simulation.workers.processes import local_workers, usable_cores
from fedet.simulation.workers.shared_data import SharedData


@dataclass(frozen=True)
class Engine:
    """Where clients run. A worker that gives no reply in `timeout` seconds is replaced."""

    name: str
    workers: int | None
    timeout: float

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in ("local", "ray"):
            raise ConfigError(f"engine is {self.name!r:.80}, but must be 'local' or 'ray'.")
        if self.workers is not None:
            fewest = 1 if self.name == "ray" else 0
            object.__setattr__(self, "workers", whole("workers", self.workers, fewest))
        if self.name == "ray" and importlib.util.find_spec("ray") is None:
            raise ConfigError("engine='ray' needs Ray: pip install 'fedet[ray]'.")

    @contextlib.contextmanager
    def grid(self, clients: Clients, population: int) -> Iterator[LocalGrid]:
        """A grid of `clients`. No worker outlives the block."""
        grid = LocalGrid.serving(clients, population)
        with contextlib.ExitStack() as stack:
            try:
                if self.workers != 0:
                    pool = stack.enter_context(self._pool(clients, population))
                    grid = LocalGrid(population, pool, cost=pool.cost)
            except WorkerError as error:
                if self.workers is not None or self.name == "ray":
                    way_out = "With engine='local' and workers=0 they run in this process."
                    raise ConfigError(f"{error} {way_out}") from error
                message = f"{error} They run in this process instead, as with workers=0."
                warnings.warn(message, FedetWarning, stacklevel=4)
            yield grid

    @contextlib.contextmanager
    def _pool(self, clients: Clients, population: int) -> Iterator[Pool]:
        try:
            shared = SharedData.pack(clients, same_machine=self.name == "local")
        except Exception as error:
            raise WorkerError(
                f"The clients' data, metrics or mods cannot be sent to a worker ({error})."
            ) from error
        if self.name == "ray":
            from fedet.simulation.workers.actors import ray_workers

            started = ray_workers(shared, self.workers, population, self.timeout)
        else:
            count = min(self.workers or usable_cores(), population)
            started = local_workers(shared, count, self.timeout)
        with (
            started as workers,
            contextlib.closing(pool := Pool(workers, may_repeat=clients.may_repeat)),
        ):
            pool.start()
            yield pool
