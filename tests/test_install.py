"""fedet as a new user gets it: in a fresh environment, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")

pytestmark = pytest.mark.online


def run(*command, cwd):
    hidden = ("PYTHONPATH", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """Built from the source distribution, so that a file missing from either shows."""
    run(UV, "build", "--out-dir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built.as_uri()


def git(_):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git, and a copy that is a repository")
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git, marks=pytest.mark.long)])
def test_the_demo_runs_from_a_fresh_install(source, tmp_path):
    environment = tmp_path / "environment"
    python, fedet = environment / "bin" / "python", environment / "bin" / "fedet"
    try:
        run(UV, "venv", "--python", sys.executable, environment, cwd=tmp_path)
        install = (UV, "pip", "install", "--python", python)
        url = source(tmp_path)
        run(*install, f"fedet[demo] @ {url}", cwd=tmp_path)
        where = run(python, "-c", "import fedet; print(fedet.__file__)", cwd=tmp_path)
        assert Path(where.strip()).is_relative_to(environment)
        # The resolver must not give up the lean runtime for a newer torch.
        assert "executorch==1.6." in run(UV, "pip", "freeze", "--python", python, cwd=tmp_path)

        # With workers named, a worker that cannot start is an error and not a warning.
        output = run(fedet, "demo", "--workers", "2", "--run-dir", "run", cwd=tmp_path)
        assert float(re.search(r"held-out examples: (\S+)%", output)[1]) >= 94

        run(*install, f"fedet[report] @ {url}", cwd=tmp_path)
        run(fedet, "report", "run", cwd=tmp_path)
        assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")
    finally:
        shutil.rmtree(environment, ignore_errors=True)  # It is gigabytes, and pytest would keep it.
