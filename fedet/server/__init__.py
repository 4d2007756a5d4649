"""What wraps a stock Flower strategy: screening, privacy, checkpoints and a history."""

from fedet.server.app import server_app
from fedet.server.history import Failure, RoundRecord, RunResult
from fedet.server.model import initial_arrays

__all__ = ["Failure", "RoundRecord", "RunResult", "initial_arrays", "server_app"]
