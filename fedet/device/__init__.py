"""A device's folder: its limits, programs, state and last rounds. None of it imports Flower."""

from fedet.device.folder import Device
from fedet.device.limits import Limits

__all__ = ["Device", "Limits"]
