"""The lean runtime, in a process of its own because the choice belongs to the process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedet

SGD = [
    {},
    {"weight_decay": 0.1},
    {"momentum": 0.8, "dampening": 0.3},
    {"momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
    {"momentum": 0.9, "proximal_mu": 0.5, "clip_norm": 0.1},
]
SCRIPT = """
import json, sys
import numpy as np
import fedet

data = np.load("x.npy"), np.load("y.npy")
for index, options in enumerate(json.loads(sys.argv[1])):
    trainer = fedet.Trainer(fedet.load("model.pte"))
    trainer.fit(data, epochs=2, lr=0.1, **options)
    np.savez(str(index), **trainer.state_dict(), predicted=trainer.predict(data[0]))
assert "torch" not in sys.modules
"""


def python(*arguments, cwd, runtime="lean"):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | {"FEDET_RUNTIME": runtime},
        capture_output=True,
        text=True,
        timeout=1200,
    )


def test_the_lean_runtime_matches_the_native_sgd(case, tmp_path):
    case.program.save(tmp_path / "model.pte")
    for name, array in zip("xy", case.data(), strict=True):
        np.save(tmp_path / name, array)
    done = python("-c", SCRIPT, json.dumps(SGD), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

    for index, options in enumerate(SGD):
        trainer = fedet.Trainer(case.program)
        trainer.fit(case.data(), epochs=2, lr=0.1, **options)
        expected = trainer.state_dict() | {"predicted": trainer.predict(case.x)}
        case.assert_close(dict(np.load(tmp_path / f"{index}.npz")), expected, tolerance=1e-6)


def test_the_lean_runtime_keeps_the_whole_contract():
    """Every other test in this folder, once more."""
    here = Path(__file__)
    arguments = "-q", "--disable-warnings", "--tb=short", here.parent, "--ignore", here
    done = python("-m", "pytest", *arguments, cwd=here.parents[2])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("runtime", "answer"),
    [("", "False"), ("auto", "False"), ("torch", "False"), ("lean", "True"), ("tiny", "use auto")],
)
def test_the_choice_where_torch_is_installed(tmp_path, runtime, answer):
    code = "from fedet.runtime import bindings; print(bindings.is_lean())"
    done = python("-c", code, cwd=tmp_path, runtime=runtime)
    assert answer in done.stdout + done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it comes from how ELF symbols are bound")
@pytest.mark.parametrize("first", ["torch", "executorch.extension.pybindings.portable_lib"])
def test_an_order_of_imports_that_slows_xnnpack_is_named(tmp_path, first):
    code = f"import {first}, executorch.extension.training, fedet.runtime.bindings as b; b.native()"
    done = python("-c", code, cwd=tmp_path, runtime="torch")
    assert done.returncode == 0, done.stderr
    assert ("picks slower kernels" in done.stderr) == (first == "torch")
