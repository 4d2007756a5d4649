"""ExecuTorch's Python bindings, and the two settings that they keep for the whole process."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fedet.checks import whole
from fedet.errors import ConfigError, FedetWarning

_PORTABLE_LIB = "executorch.extension.pybindings.portable_lib"
_OUTPUT_SWITCH = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"
# Loaded in this order, XNNPACK is linked to torch's copy of cpuinfo, and misreads it.
_CROSSED = [
    "torch._C",
    "executorch.extension.training.pybindings._training_lib",
    "executorch.extension.pybindings._C",
]

generation = 0
"""Counts thread pools. A loaded method points into the pool that it was loaded under."""

_quiet_lock = threading.RLock()
_pool_changes = threading.Condition()
_pool_users: Counter[int] = Counter()
"""How many `thread_pool` blocks each thread is inside."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop what native code writes to standard error, and the bindings' 'experimental' warnings.

    Both belong to the whole process, so threads take turns. Otherwise one could save another's
    silence, and restore that for good.
    """
    with _quiet_lock:
        if sys.stderr is not None:
            sys.stderr.flush()
        saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
        try:
            os.dup2(null, 2)
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            os.close(null)


def prefer_lean() -> None:
    """Run without torch even where it is installed, unless ``FEDET_RUNTIME`` says otherwise."""
    if not os.environ.get("FEDET_RUNTIME"):
        os.environ["FEDET_RUNTIME"] = "lean"


@functools.cache
def is_lean() -> bool:
    """Whether this process runs without torch: because it is absent, or by ``FEDET_RUNTIME``."""
    choice = os.environ.get("FEDET_RUNTIME") or "auto"
    if choice not in ("auto", "lean", "torch"):
        raise ConfigError(f"FEDET_RUNTIME is {choice!r}; use auto, lean or torch.")
    has_torch = importlib.util.find_spec("torch") is not None
    if choice == "torch" and not has_torch:
        raise ConfigError("FEDET_RUNTIME is 'torch', but torch is not installed. Unset it.")
    if choice == "auto":
        return not has_torch or os.environ.get(_OUTPUT_SWITCH) == "executorch"
    return choice == "lean"


@functools.cache
def native() -> Any:
    """ExecuTorch's ``portable_lib``, set up for this process's runtime."""
    switch = is_lean() and _OUTPUT_SWITCH not in os.environ
    if switch:
        os.environ[_OUTPUT_SWITCH] = "executorch"
    try:
        with quiet():
            library = importlib.import_module(_PORTABLE_LIB)
    except ImportError as error:
        raise ConfigError(
            f"ExecuTorch's runtime does not load ({error}). Install executorch 1.6 or later."
        ) from error
    finally:
        if switch:
            del os.environ[_OUTPUT_SWITCH]
    if (
        sys.platform == "linux"
        and [name for name in list(sys.modules) if name in _CROSSED] == _CROSSED
    ):
        warnings.warn(
            "executorch.extension.training was imported before ExecuTorch's runtime, so XNNPACK "
            f"picks slower kernels, which round differently. Import {_PORTABLE_LIB} first.",
            FedetWarning,
            stacklevel=1,
        )
    return library


def load(pte: bytes, ptd: bytes | None, *, trace: bool = False) -> Any:
    """An ``ExecuTorchModule``. It borrows the bytes, so the caller keeps them alive."""
    return native()._load_for_executorch_from_buffer(pte, ptd, enable_etdump=trace)


def kernels() -> frozenset[str]:
    """The operators that the installed runtime can run, such as ``aten::add.out``."""
    return frozenset(native()._get_operator_names())


@functools.cache
def _pool() -> list[int]:
    with quiet():
        return [native()._threadpool_get_thread_count()]


def thread_count() -> int:
    return _pool()[0]


def set_thread_count(count: int) -> None:
    """Resize the process's pool, once no other thread is inside `thread_pool`."""
    with thread_pool(count):
        pass


def thread_pool(count: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Keep other threads from resizing the pool, which would free it under a running method.

    Args:
        count: The size that the pool must have. The default leaves it as it is.
    """
    if count is None and threading.get_ident() in _pool_users:
        return contextlib.nullcontext()  # A block around this one holds it. This is much quicker.
    return _holding_pool(count)


@contextlib.contextmanager
def _holding_pool(count: int | None) -> Iterator[None]:
    count = None if count is None else whole("threads", count, 1, 1024)
    me = threading.get_ident()
    with _pool_changes:
        if count is not None and count != thread_count():
            _resize(count, me)
        _pool_users[me] += 1
    try:
        yield
    finally:
        with _pool_changes:
            _pool_users[me] -= 1
            if not _pool_users[me]:
                del _pool_users[me]
                _pool_changes.notify_all()


def _resize(count: int, me: int) -> None:
    global generation
    depth = _pool_users.pop(me, 0)  # Or two threads that both resize would wait for each other.
    try:
        _pool_changes.notify_all()
        _pool_changes.wait_for(lambda: not _pool_users or count == thread_count())
        if count != thread_count():
            with quiet():
                native()._unsafe_reset_threadpool(count)
            _pool()[0] = count
            generation += 1
    finally:
        if depth:
            _pool_users[me] = depth
