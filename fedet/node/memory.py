"""Giving memory back to the device."""

import ctypes
import gc

from fedet.runtime import cache

_LARGE = 2**21
_M_ARENA_MAX, _M_MMAP_THRESHOLD = -8, -3
_libc = ctypes.CDLL(None)
_uncollected = 0


def settle() -> None:
    """Prepare the process, so that `trim` is quick and reaches all its memory."""
    if hasattr(_libc, "mallopt"):  # glibc cannot trim the top of another thread's arena.
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGE)  # Each such block goes back when it is freed.
    gc.collect()
    gc.freeze()


def after_call(size: int) -> None:
    """httpx keeps a call's bytes in a cycle of references, which only a collection frees."""
    global _uncollected
    if (_uncollected := _uncollected + size) > _LARGE:
        _uncollected = 0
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
