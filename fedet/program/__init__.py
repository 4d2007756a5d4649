"""A .pte file: its bytes, its manifest and its digest."""

from fedet.program.file import Program, load
from fedet.program.manifest import Manifest, StateEntry, TensorSpec

__all__ = ["Manifest", "Program", "StateEntry", "TensorSpec", "load"]
