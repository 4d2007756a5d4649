"""Flower's secure aggregation and differential privacy, made safe for a program's tensors."""

from fedet.privacy.central import central_dp
from fedet.privacy.dp import LocalDP
from fedet.privacy.secagg import SecAgg

__all__ = ["LocalDP", "SecAgg", "central_dp"]
