"""A kit for testing federated rounds in pytest, with no network, Ray or subprocess.

pytest imports this package at every start, so its names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedet.compiler import check_parity
    from fedet.testing.federation import Federation, Round

_HOMES = {
    "Federation": "fedet.testing.federation",
    "Round": "fedet.testing.federation",
    "check_parity": "fedet.compiler",
}

__all__ = ["Federation", "Round", "check_parity"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
