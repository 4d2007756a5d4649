"""What travels between a server and its clients: arrays, round config and compressed updates."""

from fedet.aliases import Config, Tensors
from fedet.wire.config import RoundConfig
from fedet.wire.schema import Schema

Layout = Schema  # Its name in the first release.

__all__ = ["Config", "Layout", "RoundConfig", "Schema", "Tensors"]
