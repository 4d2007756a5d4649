"""What travels between a server and its clients: arrays, round config and compressed updates."""

from fedet.wire.config import RoundConfig
from fedet.wire.schema import Schema

__all__ = ["RoundConfig", "Schema"]
