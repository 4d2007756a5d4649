"""Power, heat and the owner's own check. The tests supply the sensors' readings."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import fedet
from fedet.device import readiness, sensors
from tests import fleet
from tests.device.support import PARTS, contents, fit, nodes, run, with_limits
from tests.fleet import assert_close, mlp

STRICT = {"min_battery": 40, "require_mains": True, "max_temperature": 70}


@pytest.fixture(autouse=True)
def supplies(monkeypatch, tmp_path):
    """Stands for the kernel's folder. While it is absent, psutil is asked."""
    monkeypatch.setattr(sensors, "POWER_SUPPLIES", tmp_path / "power_supply")
    return sensors.POWER_SUPPLIES


@pytest.fixture
def sense(monkeypatch):
    def set_readings(percent=None, plugged=None, degrees=()):
        battery = (
            None if percent is None else SimpleNamespace(percent=percent, power_plugged=plugged)
        )
        chips = {"cpu": [SimpleNamespace(current=value) for value in degrees]}
        monkeypatch.setattr(psutil, "sensors_battery", lambda: battery, raising=False)
        monkeypatch.setattr(psutil, "sensors_temperatures", lambda: chips, raising=False)

    return set_readings


@pytest.mark.parametrize(
    ("limits", "readings", "reason"),
    [
        (STRICT, {}, None),
        (STRICT, {"percent": 5, "plugged": True, "degrees": [70]}, None),
        (STRICT, {"percent": 90, "plugged": False}, "on battery power"),
        (STRICT, {"percent": 90, "plugged": None}, None),
        (STRICT, {"degrees": [40, 70.5]}, "70.5 °C, above 70"),
        ({"min_battery": 40}, {"percent": 39, "plugged": False}, "39%, below 40%"),
        ({"min_battery": 40}, {"percent": 40, "plugged": False}, None),
        ({}, {"percent": 1, "plugged": False, "degrees": [120]}, None),
    ],
)
def test_sensors(sense, limits, readings, reason):
    sense(**readings)
    found = readiness.why_not_ready(fedet.Limits(**limits))
    assert found is None if reason is None else reason in found[1]


MOUSE = {"hidpp_battery_0": "type=Battery scope=Device capacity=5 status=Discharging online=1"}
GAUGE = {"max17040": "type=Battery capacity=20 status=Discharging"}
MACHINES = {
    "a mouse": (MOUSE, None),
    "a fuel gauge": (GAUGE, (20, False)),
    "both": (MOUSE | GAUGE, (20, False)),
    "a charger of any name": (GAUGE | {"axp-usb": "type=USB online=1"}, (20, True)),
    "a port that feeds a phone": (GAUGE | {"port": "type=USB scope=Device online=1"}, (20, False)),
    "mains alone": ({"AC": "type=Mains online=1"}, None),
    "an empty bay": ({"BAT0": "type=Battery present=0 capacity=0"}, None),
    "just unplugged": (
        {"BAT0": "type=Battery capacity=100 status=Full", "ADP1": "type=Mains online=0"},
        (100, False),
    ),
    "two batteries": (
        {
            "BAT0": "type=Battery scope=System capacity=0 energy_full=10 status=Unknown",
            "BAT1": "type=Battery energy_now=24 energy_full=30 status=Charging",
        },
        (60, True),
    ),
    "counts of charge": ({"bq27": "type=Battery charge_now=1 charge_full=4"}, (25, None)),
    "no level": ({"adc": "type=Battery capacity=N/A status=Discharging"}, (None, False)),
}


@pytest.mark.parametrize(("files", "reading"), MACHINES.values(), ids=MACHINES)
def test_the_battery_is_the_machines_own(supplies, sense, files, reading):
    sense(percent=5, plugged=False)  # What psutil would make of the mouse.
    for supply, entries in files.items():
        (supplies / supply).mkdir(parents=True)
        for name, value in (entry.split("=") for entry in entries.split()):
            (supplies / supply / name).write_text(f"{value}\n")
    assert sensors.battery() == (reading and sensors.Battery(*reading))
    is_low = readiness.why_not_ready(fedet.Limits(min_battery=40)) is not None
    assert is_low == (reading in [(20, False), (25, None)])


def test_a_system_with_no_sensors_is_ready(monkeypatch):
    monkeypatch.delattr(psutil, "sensors_battery", raising=False)
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: float("N/A"), raising=False)
    assert readiness.why_not_ready(fedet.Limits(**STRICT)) is None


@pytest.mark.parametrize(
    ("ready", "reason"),
    [
        (lambda: True, None),
        (lambda: False, "it is not ready"),
        (lambda: "in use", "it is not ready: in use"),
        (lambda: np.float32(2) > 1, None),
        (lambda: None, "returned None"),
        (lambda: os.system("exit 1"), "returned 256"),
        (lambda: Path("absent").exists, "must return True, False"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        ("echo fine", None),
        ("exit 3", "it is not ready"),
        ("echo filming; false", "it is not ready: filming"),
        ("./no-such-command", "no-such-command"),
    ],
)
def test_the_owners_check(ready, reason):
    found = readiness.why_not_ready(fedet.Limits(ready=ready))
    assert found is None if reason is None else reason in found[1]


def test_a_command_that_hangs_is_a_no(monkeypatch):
    monkeypatch.setattr(readiness, "_COMMAND_SECONDS", 0.01)
    assert "took over" in readiness.why_not_ready(fedet.Limits(ready="sleep 600"))[1]


def test_a_busy_node_declines_before_it_fetches_anything_and_the_round_goes_on(tmp_path):
    device = with_limits(tmp_path / "1", 'ready = "echo filming; false"')
    result = run(nodes(tmp_path))
    (failure,) = result.history[0].failures
    assert (failure.client, failure.reason) == (1, "The device declines: it is not ready: filming.")
    assert_close(result.state_dict, fleet.train(mlp(), PARTS[0]))
    assert list(contents(device.folder)) == [device.folder / "device.toml"]


def test_heat_midway_ends_the_round_with_the_work_so_far(tmp_path, sense):
    class Warming(list):
        def __getitem__(self, index):
            sense(degrees=[60 + 2 * index])
            return super().__getitem__(index)

    sense(degrees=[60])
    x, y = fleet.examples(40)
    device = with_limits(tmp_path, "max-temperature = 70")
    client = fedet.ExecuTorchClient(fleet.program(), Warming(zip(x, y, strict=True)), device=device)
    state, count, metrics = fit(client, epochs=5)
    assert (count, metrics["stopped_early"]) == (8, True)
    assert_close(state, fleet.train(mlp(), (x[:8], y[:8])))
    with pytest.raises(fedet.DeclinedError, match=r"74\.0 °C"):
        fit(client)


def test_a_slow_check_takes_a_small_share_of_the_round():
    now, looks = [0.0], []

    def ready():
        looks.append(now[0])
        now[0] += 0.125
        return True

    watch = readiness.StopCondition(fedet.Limits(ready=ready), None, lambda: now[0])
    for _ in range(80):
        now[0] += 0.25
        assert not watch()
    assert looks == [0.25, 6.625, 13.0, 19.375]
