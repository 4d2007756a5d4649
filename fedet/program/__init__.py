"""A .pte file: its bytes, its manifest and its digest."""

from fedet import data  # noqa: F401  # First, for the reason that `fedet._BELOW` gives.
from fedet.program.file import Program, load
from fedet.program.manifest import Manifest, StateEntry, TensorSpec

__all__ = ["Manifest", "Program", "StateEntry", "TensorSpec", "load"]
