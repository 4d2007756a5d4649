"""The lean runtime, in a process of its own because the choice belongs to the process."""

import json
import os
import subprocess
import sys

import numpy as np

OPTIONS = {"epochs": 2, "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}
SCRIPT = """
import json, sys
import numpy as np
import fedet

trainer, data = fedet.Trainer(fedet.load("model.pte")), (np.load("x.npy"), np.load("y.npy"))
trainer.fit(data, **json.loads(sys.argv[1]))
np.savez("result.npz", **trainer.state_dict(), predicted=trainer.predict(data[0]))
assert "torch" not in sys.modules
"""


def test_the_lean_runtime_matches_the_native_sgd(case, trainer, tmp_path):
    case.program.save(tmp_path / "model.pte")
    for name, array in zip("xy", case.data(), strict=True):
        np.save(tmp_path / name, array)
    environment = os.environ | {"FEDET_RUNTIME": "lean"}
    command = [sys.executable, "-c", SCRIPT, json.dumps(OPTIONS)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")

    trainer.fit(case.data(), **OPTIONS)
    expected = trainer.state_dict() | {"predicted": trainer.predict(case.x)}
    case.assert_close(dict(np.load(tmp_path / "result.npz")), expected, tolerance=1e-6)
