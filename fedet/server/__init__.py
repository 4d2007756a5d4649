"""What wraps a stock Flower strategy: screening, privacy, checkpoints and a history."""

from fedet.server.app import server_app
from fedet.server.dp import central_dp
from fedet.server.history import Failure, RoundRecord
from fedet.server.model import initial_arrays
from fedet.server.results import BestModel, RunResult
from fedet.server.run_dir import SavedRun, load_run

__all__ = [
    "BestModel",
    "Failure",
    "RoundRecord",
    "RunResult",
    "SavedRun",
    "central_dp",
    "initial_arrays",
    "load_run",
    "server_app",
]
