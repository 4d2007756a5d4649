"""Every script in examples/ is run: by a test that checks its result, or else here."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
# An example's file or folder, and the test that runs it.
RUN_BY = {
    "fleet": "tests/deployment/test_fleet.py",
    "minilm_lora.py": "tests/compiler/test_pretrained.py",
    "private_rounds.py": "tests/simulation/test_scripts.py",
    "resnet18.py": "tests/compiler/test_pretrained.py",
    "test_rounds.py": "tests/simulation/test_scripts.py",
}
OTHERS = [
    p for p in sorted(EXAMPLES.rglob("*.py")) if p.relative_to(EXAMPLES).parts[0] not in RUN_BY
]


def test_the_list_is_true():
    for example, test in RUN_BY.items():
        assert (EXAMPLES / example).exists()
        assert Path(example).stem in (ROOT / test).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("script", OTHERS, ids=lambda script: script.stem)
def test_an_example_that_no_other_test_runs(script, tmp_path):
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
