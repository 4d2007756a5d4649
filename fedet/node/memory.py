"""Giving memory back to the device."""

import ctypes
import gc

from fedet.runtime import cache

_LARGE = 2**20
_libc = ctypes.CDLL(None)


def settle() -> None:
    """Leave all that exists now out of later collections, which then take a millisecond."""
    gc.collect()
    gc.freeze()


def after_call(size: int) -> None:
    """httpx keeps a call's bytes in a cycle of references, which only a collection frees."""
    if size > _LARGE:
        gc.collect()


def trim() -> None:
    """Return unused memory to the system. glibc would keep much of it for the process."""
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def unload_programs() -> None:
    """The next request loads its program again, from where the node keeps it."""
    cache.clear()
    trim()
