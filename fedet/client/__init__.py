"""A program as a Flower client, and the ClientApp that serves it to any strategy."""

from fedet.client.app import client_app
from fedet.client.client import ExecuTorchClient

__all__ = ["ExecuTorchClient", "client_app"]
