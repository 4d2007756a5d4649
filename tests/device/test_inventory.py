"""The log of rounds, ``fedet device status`` and ``fedet device prune``."""

import io
import json
import sys

import numpy as np
import pytest

import fedet
from fedet.cli import main
from fedet.device import inventory
from tests.device.support import contents, flip_a_bit, with_limits

OLD, OLDER, LATEST, INSTALLED, PINNED = (digit * 64 for digit in "abcde")
TENSORS = {"w": np.ones(1000, np.float32)}


@pytest.fixture
def device(tmp_path):
    device = with_limits(tmp_path, f'programs = ["{PINNED}"]')
    for digest in (OLDER, OLD, INSTALLED, PINNED, LATEST):
        for kind in ("personal", "algorithm", "residual"):
            device.state[f"{digest}.{kind}"] = TENSORS
        device.state.save_global(digest, TENSORS, {"method": "forward"})
        folder = tmp_path / ("installed" if digest == INSTALLED else "cache")
        folder.mkdir(exist_ok=True)
        (folder / f"{digest}.pte").write_bytes(bytes(2000))
    return device


@pytest.fixture
def run(monkeypatch, capsys):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["fedet", "device", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or capsys.readouterr().out

    return call


def test_the_log_is_bounded_and_keeps_the_newest(device):
    for number in range(3000):
        device.rounds.add("train", program=OLD, server_round=np.int64(number), loss=np.float32(2))
        assert device.rounds.path.stat().st_size <= 2**17
    numbers = [entry.server_round for entry in device.rounds.read()]
    assert len(numbers) > 300 and numbers == list(range(3000 - len(numbers), 3000))


@pytest.mark.parametrize("litter", [b'{"version":1,"ti', bytes(99), b'{"version":1,"time":"x"}\n'])
def test_a_spoilt_line_costs_only_itself(device, litter):
    device.rounds.add("train", loss=float("nan"))
    with device.rounds.path.open("ab") as file:
        file.write(litter)
    device.rounds.add("evaluate", loss=0.5)
    assert [(e.stage, e.loss) for e in device.rounds.read()] == [("train", None), ("evaluate", 0.5)]


def test_a_newer_log_is_refused(device):
    device.rounds.path.write_text('{"version":2}\n')
    with pytest.raises(fedet.StateError, match="Upgrade fedet"):
        device.rounds.read()


def test_a_log_that_cannot_be_written_fails_no_round(device, caplog):
    device.rounds.path.mkdir()
    device.rounds.add("train")
    assert "The round is missing" in caplog.text


def test_status_shows_programs_and_rounds_and_changes_nothing(device, run):
    device.rounds.add("train", program=OLD, server_round=6)
    device.rounds.add(
        "train", program=LATEST, server_round=7, examples=40, loss=0.25, steps=5, seconds=1.5
    )
    device.rounds.add("evaluate", outcome="declined", reason="too\x1b[2J\nhot")
    before = contents(device.folder)
    rows = [line.split() for line in run("status", device.folder, "--rounds", 2).splitlines()]
    assert {row[0][0]: row[1] for row in rows[3:8]} == {
        "a": "retired", "b": "retired", "c": "latest", "d": "installed", "e": "pinned",
    }  # fmt: skip
    assert [" ".join(row[2:]) for row in rows[10:]] == [
        f"{LATEST[:12]} 7 train 40 0.25 5 1.5 done",
        r"- - evaluate - - - - declined: too\x1b[2J\nhot",
    ]
    found = json.loads(run("status", "--device", device.folder, "--json"))
    assert [entry["server_round"] for entry in found["rounds"]] == [6, 7, None]
    (sizes,) = (program["sizes"] for program in found["programs"] if program["digest"] == OLD)
    files = (device.folder / "state" / OLD).iterdir()
    assert sizes == {"cached": 2000} | {path.stem: path.stat().st_size for path in files}
    assert contents(device.folder) == before


def test_a_mistyped_folder_is_not_an_empty_device(tmp_path, run):
    assert "No such file" in run("status", tmp_path / "absent")
    assert "No round is logged" in run("status", tmp_path)


def test_prune_says_what_it_would_lose_and_removes_only_on_request(device, run):
    before = contents(device.folder)
    text = run("prune", device.folder)
    assert text.count("personal tensors") == 2 and "Nothing was removed" in text
    assert contents(device.folder) == before
    assert "Removed 1 program(s)" in run("prune", device.folder, "--program", "BBBB", "--yes")
    assert device.state.get(f"{OLD}.personal")
    assert "Removed 1 program(s)" in run("prune", device.folder, "--yes")
    kept = {
        path: data for path, data in before.items() if not (OLD in str(path) or OLDER in str(path))
    }
    assert contents(device.folder) == kept
    assert "no retired program" in run("prune", device.folder, "--yes")


@pytest.mark.parametrize(("answer", "left"), [("y\n", 3), ("\n", 5)])
def test_prune_asks_at_a_terminal(device, run, monkeypatch, answer, left):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdin", Terminal(answer))
    run("prune", device.folder)
    assert len(inventory.held_programs(device)) == left


@pytest.mark.parametrize(
    ("prefix", "message"), [("cccc", "it is latest"), ("a", "4 or more"), ("ffff", "exactly one")]
)
def test_prune_takes_only_a_retired_program(device, run, prefix, message):
    assert message in run("prune", device.folder, "--program", prefix, "--yes")
    assert len(inventory.held_programs(device)) == 5


def test_nothing_is_retired_while_the_latest_is_unknown(device, run):
    flip_a_bit(device.folder / "state" / "latest.safetensors")
    assert "not clear which program" in run("prune", device.folder, "--yes")


def test_a_program_that_came_back_into_use_stays(device):
    listed = inventory.retired(device)
    device.state.save_global(OLD, TENSORS, {"method": "forward"})
    assert [program.digest for program in inventory.prune(device, listed)] == [OLDER]
