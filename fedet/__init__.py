"""Federated learning with Flower on ExecuTorch.

Public names load on first use, so a device pays only for the packages that it needs.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from fedet._version import __version__
from fedet.errors import (
    ConfigError,
    DataError,
    DeclinedError,
    ExportError,
    FedetError,
    FedetWarning,
    NonFiniteError,
    ProgramError,
    StateError,
)

if TYPE_CHECKING:
    from fedet.algorithms import Algorithm
    from fedet.client.app import client_app
    from fedet.client.client import ExecuTorchClient
    from fedet.compiler import InferenceProgram, apply_state, export, export_inference
    from fedet.device import Device, Limits
    from fedet.privacy.dp import LocalDP
    from fedet.privacy.secagg import SecAgg
    from fedet.program import Program, load
    from fedet.runtime import EvalResult, FitResult, RecordDP, Trainer, metric_on
    from fedet.server import (
        BestModel,
        Failure,
        RoundRecord,
        RunResult,
        SavedRun,
        central_dp,
        initial_arrays,
        load_run,
        load_runs,
        server_app,
    )
    from fedet.simulation.run import simulate

_HOMES = {
    "Algorithm": "algorithms",
    "apply_state": "compiler",
    "export": "compiler",
    "export_inference": "compiler",
    "InferenceProgram": "compiler",
    "Program": "program",
    "load": "program",
    "EvalResult": "runtime",
    "FitResult": "runtime",
    "RecordDP": "runtime",
    "Trainer": "runtime",
    "metric_on": "runtime",
    "Device": "device",
    "Limits": "device",
    "ExecuTorchClient": "client.client",
    "client_app": "client.app",
    "LocalDP": "privacy.dp",
    "SecAgg": "privacy.secagg",
    "central_dp": "server",
    "BestModel": "server",
    "Failure": "server",
    "RoundRecord": "server",
    "RunResult": "server",
    "initial_arrays": "server",
    "server_app": "server",
    "SavedRun": "server",
    "load_run": "server",
    "load_runs": "server",
    "simulate": "simulation.run",
}

# Flower's simulation imports the ServerApp and the ClientApp on two threads. If one imports a
# module while the other imports its package, Python may give either a half-loaded module. So the
# packages that another one is built on are imported first, from the lowest up.
_SHARED = ("data", "program", "optim", "runtime", "algorithms", "device", "wire", "privacy")
_BELOW = {package: _SHARED[:i] for i, package in enumerate(_SHARED)} | {
    "compiler": _SHARED[:4],
    **dict.fromkeys(("client", "server"), _SHARED),
    "simulation": (*_SHARED, "server", "client"),
}

__all__ = [
    "Algorithm",
    "BestModel",
    "ConfigError",
    "DataError",
    "DeclinedError",
    "Device",
    "EvalResult",
    "ExecuTorchClient",
    "ExportError",
    "Failure",
    "FedetError",
    "FedetWarning",
    "FitResult",
    "InferenceProgram",
    "Limits",
    "LocalDP",
    "NonFiniteError",
    "Program",
    "ProgramError",
    "RecordDP",
    "RoundRecord",
    "RunResult",
    "SavedRun",
    "SecAgg",
    "StateError",
    "Trainer",
    "__version__",
    "apply_state",
    "central_dp",
    "client_app",
    "export",
    "export_inference",
    "initial_arrays",
    "load",
    "load_run",
    "load_runs",
    "metric_on",
    "server_app",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES and not _is_submodule(name):
        raise AttributeError(f"module 'fedet' has no attribute {name!r}")
    home = _HOMES.get(name, name)
    try:
        for package in (*_BELOW.get(top := home.partition(".")[0], ()), top, home):
            module = importlib.import_module(f"fedet.{package}")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ExportError(
            f"fedet.{name} needs PyTorch, which is not installed here. Export on a machine that "
            "has it, and copy the .pte file."
        ) from error
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def _is_submodule(name: str) -> bool:
    is_public = name.isidentifier() and not name.startswith("_")
    return is_public and importlib.util.find_spec(f"fedet.{name}") is not None


def __dir__() -> list[str]:
    return sorted(__all__)
