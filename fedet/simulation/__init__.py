"""A whole federation on a laptop or a cluster: the real apps, over real serialised messages."""

from fedet.server import SavedRun, load_run
from fedet.simulation.run import simulate

__all__ = ["SavedRun", "load_run", "simulate"]
