"""Local training on the ExecuTorch runtime."""

from fedet.runtime.metrics import metric_on
from fedet.runtime.record_dp import RecordDP, Spending
from fedet.runtime.results import EvalResult, FitResult
from fedet.runtime.trainer import Trainer

__all__ = ["EvalResult", "FitResult", "RecordDP", "Spending", "Trainer", "metric_on"]
