"""What wraps a stock Flower strategy: screening, privacy, checkpoints and a history."""

from fedet.server.app import server_app
from fedet.server.dp import central_dp
from fedet.server.history import Failure, RoundRecord
from fedet.server.model import initial_arrays
from fedet.server.results import BestModel, RunResult
from fedet.server.run_dir import SavedRun, SavedRuns, load_run, load_runs

__all__ = [
    "BestModel",
    "Failure",
    "RoundRecord",
    "RunResult",
    "SavedRun",
    "SavedRuns",
    "central_dp",
    "initial_arrays",
    "load_run",
    "load_runs",
    "server_app",
]
