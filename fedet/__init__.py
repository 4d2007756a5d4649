"""Federated learning with Flower on ExecuTorch.

Public names load on first use, so a device pays only for the packages that it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedet._version import __version__
from fedet.errors import (
    ConfigError,
    DataError,
    ExportError,
    FedetError,
    FedetWarning,
    NonFiniteError,
    ProgramError,
    StateError,
)

if TYPE_CHECKING:
    from fedet.compiler import export
    from fedet.program import Program, load
    from fedet.runtime import EvalResult, FitResult, Trainer

_HOMES = {
    "export": "compiler",
    "Program": "program",
    "load": "program",
    "EvalResult": "runtime",
    "FitResult": "runtime",
    "Trainer": "runtime",
}

__all__ = [
    "ConfigError",
    "DataError",
    "EvalResult",
    "ExportError",
    "FedetError",
    "FedetWarning",
    "FitResult",
    "NonFiniteError",
    "Program",
    "ProgramError",
    "StateError",
    "Trainer",
    "__version__",
    "export",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedet' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"fedet.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
