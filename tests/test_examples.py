"""Every script in examples/ is run by a test that checks its result."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
# An example's file or folder, and the test that runs it.
RUN_BY = {
    "cpp": "tests/compiler/test_other_hosts.py",
    "feddyn.py": "tests/simulation/test_scripts.py",
    "fleet": "tests/deployment/test_fleet.py",
    "hospital_sites.py": "tests/data/test_encoding.py",
    "minilm_lora.py": "tests/compiler/test_pretrained.py",
    "moon.py": "tests/simulation/test_scripts.py",
    "private_rounds.py": "tests/simulation/test_scripts.py",
    "resnet18.py": "tests/compiler/test_pretrained.py",
    "smollm_lora.py": "tests/compiler/test_pretrained.py",
    "test_rounds.py": "tests/simulation/test_scripts.py",
}


def test_every_example_has_a_test():
    scripts = [*EXAMPLES.rglob("[!_]*.py"), *EXAMPLES.rglob("*.cpp")]
    assert {path.relative_to(EXAMPLES).parts[0] for path in scripts} == set(RUN_BY)
    for example, test in RUN_BY.items():
        assert Path(example).stem in (ROOT / test).read_text(encoding="utf-8")
