"""From `engine` and `workers` to a grid with its workers running."""

import contextlib
from collections.abc import Callable, Iterator

from fedet.simulation.grid import App, LocalGrid
from fedet.simulation.parcel import Parcel
from fedet.simulation.pool import Pool
from fedet.simulation.processes import local_workers, usable_cores


@contextlib.contextmanager
def open_grid(
    build: Callable[[], App], population: int, *, workers: int | None, patience: float
) -> Iterator[LocalGrid]:
    grid = LocalGrid.serving(build(), population)
    with contextlib.ExitStack() as stack:
        if workers != 0:
            parcel = Parcel.pack(build, same_machine=True)
            count = min(workers or usable_cores(), population)
            started = stack.enter_context(local_workers(parcel, count, patience))
            pool = stack.enter_context(contextlib.closing(Pool(started)))
            for worker in started:
                worker.wait_until_ready()
            grid = LocalGrid(population, pool, cost=pool.cost)
        yield grid
