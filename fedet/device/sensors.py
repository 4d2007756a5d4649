"""The machine's own battery and temperature. A sensor that is absent or broken reads as None."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

POWER_SUPPLIES = Path("/sys/class/power_supply")


@dataclass(frozen=True)
class Battery:
    """The charge in percent, and whether mains power is on. Either is None if it is unknown."""

    percent: float | None
    power_plugged: bool | None


def battery() -> Battery | None:
    """The batteries that power the machine, as one.

    On Linux psutil picks a battery by its name, so it takes a wireless mouse's and overlooks a
    board's fuel gauge. The kernel says what each supply is, and whom it serves.
    """
    try:
        supplies = sorted(POWER_SUPPLIES.iterdir())
    except OSError:
        supplies = []
    if not supplies:
        reading = _from_psutil("sensors_battery")
        return None if reading is None else Battery(reading.percent, reading.power_plugged)
    own = [supply for supply in supplies if _text(supply / "scope") != "device"]
    batteries = [s for s in own if _text(s / "type") == "battery" and _text(s / "present") != "0"]
    if not batteries:
        return None
    chargers = [supply for supply in own if _text(supply / "type") != "battery"]
    return Battery(_percent(batteries), _is_plugged(batteries, chargers))


def temperature() -> float | None:
    """The highest reading of any sensor in °C."""
    chips = _from_psutil("sensors_temperatures") or {}
    return max((sensor.current for chip in chips.values() for sensor in chip), default=None)


def _percent(batteries: list[Path]) -> float | None:
    """Each battery counts by its size, if all give that in one unit."""
    known = {each: percent for each in batteries if (percent := _percent_of(each)) is not None}
    if not known:
        return None
    for unit in ("energy", "charge"):
        sizes = {each: _number(each / f"{unit}_full") or 0 for each in known}
        if all(sizes.values()):
            return sum(known[each] * size for each, size in sizes.items()) / sum(sizes.values())
    return sum(known.values()) / len(known)


def _percent_of(supply: Path) -> float | None:
    if (capacity := _number(supply / "capacity")) is not None:
        return min(capacity, 100)
    for unit in ("energy", "charge"):
        now, full = _number(supply / f"{unit}_now"), _number(supply / f"{unit}_full")
        if now is not None and full:
            return min(100 * now / full, 100)
    return None


def _is_plugged(batteries: list[Path], chargers: list[Path]) -> bool | None:
    statuses = {_text(each / "status") for each in batteries}
    online = {each: _number(each / "online") for each in chargers}
    if any(online.values()) or "charging" in statuses:
        return True
    is_mains_off = any(on == 0 and _text(each / "type") == "mains" for each, on in online.items())
    if is_mains_off or "discharging" in statuses:
        return False
    return True if statuses & {"full", "not charging"} else None


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):  # A driver fails a read when its chip does not answer.
        return path.read_text(encoding="ascii", errors="replace").strip().lower()
    return ""


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdigit() else None


def _from_psutil(name: str) -> Any:
    """psutil lacks these functions on some systems, and boards have odd files in /sys."""
    try:
        return getattr(psutil, name)()
    except (AttributeError, OSError, TypeError, ValueError):
        return None
