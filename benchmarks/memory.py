"""This process's memory, as Linux and glibc count it."""

import ctypes
import gc
from pathlib import Path

_libc = ctypes.CDLL(None)


class _Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]


def heap():
    """Bytes that malloc has handed out, mapped blocks included."""
    gc.collect()
    _libc.mallinfo2.restype = _Mallinfo
    info = _libc.mallinfo2()
    return info.field4 + info.field7


def status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def resident():
    gc.collect()
    _libc.malloc_trim(0)
    return status("VmRSS")


def watch_peak():
    """A function that gives how far the resident size has peaked above its level now."""
    start = resident()
    Path("/proc/self/clear_refs").write_text("5")
    return lambda: status("VmHWM") - start
