"""A whole federation on one machine: the real apps, over real serialised messages."""

from fedet.simulation.run import simulate

__all__ = ["simulate"]
