"""Whether a device is ready to work now, and whether it still is."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable

import numpy as np

from fedet.device import sensors
from fedet.device.limits import Limits
from fedet.errors import DeclinedError
from fedet.runtime import bindings

_COMMAND_SECONDS = 30
# The gap between two checks of the sensors is this many times as long as a check takes.
_WORK_PER_LOOK = 50
_LONGEST_GAP = 30.0


def why_not_ready(limits: Limits) -> tuple[str, str] | None:
    """The code and the reason, if the device may not work now. An absent sensor never stops it."""
    if limits.require_mains or limits.min_battery is not None:
        charge = sensors.battery()
        if charge is not None and not charge.power_plugged:
            if limits.require_mains and charge.power_plugged is not None:
                return "battery", "it is on battery power, and require-mains is set"
            if charge.percent is not None and charge.percent < (limits.min_battery or 0):
                return (
                    "battery",
                    f"its battery is at {charge.percent:.0f}%, below {limits.min_battery:g}%",
                )
    if limits.max_temperature is not None:
        degrees = sensors.temperature()
        if degrees is not None and degrees > limits.max_temperature:
            return "temperature", f"it is at {degrees:.1f} °C, above {limits.max_temperature:g} °C"
    reason = None if limits.ready is None else _ask(limits.ready)
    return ("not-ready", reason) if reason else None


def require_ready(limits: Limits) -> None:
    """Raise a `DeclinedError` with the reason, unless the device may work now."""
    if found := why_not_ready(limits):
        raise DeclinedError(f"The device declines: {found[1]}.", code=found[0])


def cap_threads(limits: Limits) -> None:
    """Shrink the process's thread pool to the limit."""
    if limits.threads is not None and bindings.thread_count() > limits.threads:
        bindings.set_thread_count(limits.threads)


class StopCondition:
    """The `should_stop` of one round's work.

    Attributes:
        reason: Why the work must stop, once it must.
    """

    def __init__(
        self,
        limits: Limits | None,
        deadline: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limits, self._deadline, self._clock = limits, deadline, clock
        self._started = self._next_look = clock()
        self.reason: str | None = None

    def __call__(self) -> bool:
        now, limits = self._clock(), self._limits
        if self._deadline is not None and now - self._started >= self._deadline:
            self.reason = f"deadline-seconds is {self._deadline:g}"
        elif limits and limits.max_seconds and now - self._started >= limits.max_seconds:
            self.reason = f"the device's max-seconds is {limits.max_seconds:g}"
        elif limits and now >= self._next_look:
            _, self.reason = why_not_ready(limits) or (None, None)
            done = self._clock()
            self._next_look = done + min(_WORK_PER_LOOK * (done - now), _LONGEST_GAP)
        return self.reason is not None


def _ask(check: Callable[[], bool | str] | str) -> str | None:
    try:
        answer = _run(check) if isinstance(check, str) else check()
    except Exception as error:  # A check that fails must not count as ready.
        return f"its ready check failed with {error!r:.200}"
    if isinstance(answer, str) and answer:
        return f"it is not ready: {answer[:200].rstrip('.')}"
    if not isinstance(answer, bool | np.bool_ | str):  # An exit status of 0 would mean False.
        return f"its ready check returned {answer!r:.80}, and must return True, False or a reason"
    return None if answer else "it is not ready"


def _run(command: str) -> bool | str:
    # A file, since a pipe would be held open by whatever the command leaves in the background.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            process_group=0,
        )  # fmt: skip
        try:
            code = process.wait(_COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"its ready command took over {_COMMAND_SECONDS} s"
        output.seek(0)
        return code == 0 or " ".join(output.read(1000).decode(errors="replace").split())
