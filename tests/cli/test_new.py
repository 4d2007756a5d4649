import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import psutil
import pytest
from flwr.cli.build import build_fab_from_disk
from typer.testing import CliRunner

import fedet
from fedet.cli import app

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")


def new(name):
    return CliRunner().invoke(app, ["new", "--", str(name)], catch_exceptions=False).output


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("my-app", "my_app"),
        ("Heart  Study 2.0", "heart_study_2_0_app"),
        ("class", "class_app"),
        ("fedet", "fedet_app"),
        ("it's here/deep/torch/", "torch_app"),
    ],
)
def test_any_plain_name_gives_an_app_that_flower_accepts(name, package, tmp_path):
    folder = tmp_path / name
    assert "python simulate.py" in new(folder)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    assert project["tool"]["flwr"]["app"]["components"]["clientapp"] == f"{package}.client:app"
    assert f"{package}/client.py".encode() in build_fab_from_disk(folder)
    for path in folder.rglob("*.py"):
        compile(path.read_text(), path, "exec")
    assert not any(b"{{" in (data or b"") for data in contents(folder).values())


@pytest.mark.parametrize("name", ["2024", "-x", 'a"b', "$(x)", "größe", "a\nb", "a" * 29, "/"])
def test_a_name_that_cannot_be_an_apps_is_refused(name, tmp_path):
    with pytest.raises(fedet.ConfigError, match=r"cannot name an app|shorter name"):
        new(tmp_path / name)
    assert not contents(tmp_path)


@pytest.mark.parametrize("mine", ["study", "study/notes.txt", "study/.gitignore"])
def test_nothing_is_overwritten(mine, tmp_path):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(fedet.ConfigError, match=r"already has|Not a directory"):
        new(tmp_path / "study")
    assert contents(tmp_path) == before


def test_the_current_folder_may_have_an_environment_in_it(tmp_path, monkeypatch):
    (tmp_path / "study" / ".venv").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "study")
    new(".")
    assert Path("study_app/model.py").is_file()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def installed(tmp_path):
    """Runs a shell command with the built wheel, over this environment's other packages."""
    folder = tmp_path / "environment"
    for command in (
        ["build", "--wheel", "--no-build-isolation", "--python", sys.executable, ROOT, "-o", "."],
        ["venv", "--python", sys.executable, folder],
    ):
        subprocess.run([UV, "--offline", *command], cwd=tmp_path, check=True, timeout=300)
    install = [UV, "--offline", "pip", "install", "--no-deps", "--python", folder / "bin/python"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True, timeout=300)
    # A folder that a .pth file names is searched, but its own .pth files, and so the checkout, not.
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    for script in Path(sysconfig.get_path("scripts")).glob("fl[ow]*"):
        copy = Path(shutil.copy(script, folder / "bin"))
        copy.write_text(re.sub(r"\A#!.*", f"#!{folder}/bin/python", copy.read_text()))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}",
        "FLWR_HOME": str(tmp_path / "flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": free_port(),
        "FLWR_LOCAL_CONTROL_API_PORT": free_port(),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def run(command, cwd):
        done = subprocess.run(
            command, shell=True, cwd=cwd, env=environment, capture_output=True, text=True,
            timeout=900,
        )  # fmt: skip
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr

    assert str(folder) in run("python -c 'import fedet; print(fedet.__file__)'", tmp_path)
    yield run
    # `flwr run` leaves its SuperLink running. Only this test's processes have this home.
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("FLWR_HOME") == environment["FLWR_HOME"]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
def test_the_readmes_commands_run_from_an_installed_wheel(installed, tmp_path):
    installed("fedet new 'My Study'", tmp_path)
    folder = tmp_path / "My Study"
    blocks = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    output = "".join(installed(line, folder) for block in blocks for line in block.splitlines())
    assert "2 passed" in output and "FedetWarning" not in output
    assert fedet.load(folder / "model.pte").manifest.batch_size == 32

    runs = sorted(map(fedet.load_run, (folder / "runs").iterdir()), key=lambda run: run.round)
    assert [run.round for run in runs] == [3, 5], output
    for run, lr in zip(runs, (0.05, 0.1), strict=True):
        config = {"local-epochs": 3, "batch-size": 32, "lr": lr, "momentum": 0.9}
        assert run.settings["config"] == config
        assert not any(record.failures for record in run.history)
        assert run.history[-1].metrics["accuracy"] > 0.85
