"""What travels between a server and its clients: arrays, round config and compressed updates."""

from fedet.wire.arrays import Tensors
from fedet.wire.config import Config, RoundConfig
from fedet.wire.layout import Layout

__all__ = ["Config", "Layout", "RoundConfig", "Tensors"]
