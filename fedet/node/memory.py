"""Giving memory back to the device."""

import ctypes
import gc

from fedet.runtime import cache

_libc = ctypes.CDLL(None)


def trim() -> None:
    """Return freed memory to the system. glibc would keep much of it for the process."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def unload_programs() -> None:
    """The next request loads its program again, from where the node keeps it."""
    cache.clear()
    gc.collect()
    trim()
