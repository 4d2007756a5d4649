"""How a client uses its device: it obeys the limits, saves the latest model and logs each round."""

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Any

from fedet.aliases import Tensors
from fedet.checks import whole
from fedet.device import Device, Limits
from fedet.device.readiness import cap_threads, require_ready
from fedet.errors import DeclinedError
from fedet.program import Program
from fedet.runtime.cache import LoadedProgram


def allowed_threads(device: Device | None, threads: int | None) -> int | None:
    """`threads`, within the device's limit. The pool is also shrunk to that."""
    if device is None:
        return threads
    cap_threads(limits := device.limits)
    if threads is None or limits.threads is None:
        return threads
    return min(whole("threads", threads, 1), limits.threads)


def limits_if_ready(device: Device | None, program: Program) -> Limits | None:
    """The device's limits, if it agrees to work now."""
    if device is None:
        return None
    device.programs.admit(program)
    require_ready(limits := device.limits)
    return limits


def keep_model(
    device: Device,
    program: LoadedProgram,
    model: Tensors,
    personal: Collection[str],
    algorithm: str,
) -> None:
    """Keep the global model and its program, so that applications can load them."""
    if device.programs.find(program.digest) is None:
        device.programs.cache(program.source)
    device.programs.save_global(program.digest, model, program.manifest.method, personal, algorithm)


@contextlib.contextmanager
def logged(device: Device | None, stage: str) -> Iterator[dict[str, Any]]:
    """Yields the fields of a log entry, which is written if the block sets any or declines."""
    fields: dict[str, Any] = {}
    started = time.monotonic()
    try:
        yield fields
    except DeclinedError as error:
        fields |= {"outcome": "declined", "reason": str(error)}
        raise
    except Exception as error:
        if fields:
            fields |= {"outcome": "failed", "reason": str(error)}
        raise
    finally:
        if device is not None and fields:
            device.rounds.add(stage, seconds=time.monotonic() - started, **fields)
