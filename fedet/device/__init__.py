"""A device's folder: its owner's limits, its programs and its state. None of it imports Flower."""

from fedet.device.folder import Device
from fedet.device.limits import Limits

__all__ = ["Device", "Limits"]
