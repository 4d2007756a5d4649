"""Calls each pickled function that appears in `run-dir` with the grid, and pickles the outcome."""

import pickle
import time
import traceback
from pathlib import Path

from flwr.serverapp import ServerApp

app = ServerApp()


@app.main()
def main(grid, context):
    folder = Path(context.run_config["run-dir"])
    for _ in range(36_000):
        if (folder / "end").exists():
            (folder / "end").unlink()
            return
        if (job := folder / "job").exists():
            data = job.read_bytes()
            job.unlink()
            try:
                outcome = pickle.loads(data)(grid, context)
            except Exception:
                outcome = RuntimeError(traceback.format_exc())
            (folder / "part").write_bytes(pickle.dumps(outcome))
            (folder / "part").rename(folder / "outcome")
        time.sleep(0.05)
