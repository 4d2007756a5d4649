"""Transforms of the gradients, optimisers and schedules, which `Trainer.fit` chains into a step.

All of it is NumPy, so it runs on a device with no PyTorch.
"""

from fedet import data  # noqa: F401  # First, for the reason that `fedet._BELOW` gives.
from fedet.optim.base import Optimizer, Step, Transform, chain, from_function
from fedet.optim.optimizers import adam, adamw, sgd
from fedet.optim.schedules import constant_schedule, cosine_schedule, linear_schedule
from fedet.optim.transforms import add, clip_by_global_norm, freeze, proximal, scale

__all__ = [
    "Optimizer",
    "Step",
    "Transform",
    "adam",
    "adamw",
    "add",
    "chain",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_schedule",
    "freeze",
    "from_function",
    "linear_schedule",
    "proximal",
    "scale",
    "sgd",
]
