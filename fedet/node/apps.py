"""What a node runs: a `ClientApp` that is installed on the device, or one made from flags."""

import contextlib
import importlib
import inspect
import json
import logging
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.clientapp import ClientApp

from fedet.client.app import client_app
from fedet.client.client import ExecuTorchClient
from fedet.client.context import DEVICE_KEY, named_device
from fedet.client.node import Node
from fedet.data import Newest
from fedet.errors import ConfigError
from fedet.node import flower

_log = logging.getLogger("flwr")


def imported(reference: str) -> Any:
    """The object at `module:name`. The module may also be in the current folder."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ConfigError(f"--app is {reference!r}, but must be like my_app.client:app.")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ConfigError(f"Cannot load the app {reference}: {error!r}.") from error


def installed_app(reference: str) -> ClientApp:
    if not isinstance(app := imported(reference), ClientApp):
        raise ConfigError(
            f"{reference} is a {type(app).__name__}, not a ClientApp. Make one with "
            "fedet.client_app(client_fn)."
        )
    return app


def app_on_files(
    train: Path | None,
    test: Path | None,
    rows: int | None,
    personal: Sequence[str],
    **protections: Any,
) -> ClientApp:
    """An app for the server's program. It opens the files for each request, so they may grow."""
    paths = [path and path.expanduser() for path in (train, test)]
    for path in paths:
        if path is not None and not path.exists():
            _log.warning("There is no data at %s yet. The node waits for it.", path)
    allow_open_files()  # Each mapped array holds its file open.

    def client_fn(_: Context) -> ExecuTorchClient:
        # A release must arrive even while the data is damaged, or is for another program.
        is_release = (node := Node.answering()) and node.request.terms.release
        train, test = (
            path if path and path.exists() and not is_release else None for path in paths
        )
        newest = Newest(train, rows) if train and rows else train
        return ExecuTorchClient(train=newest, test=test, personal=personal)

    return client_app(client_fn, **protections)


def app_on_node_config() -> ClientApp:
    """What a SuperNode runs under `fedet fleet`: the node config names its data."""

    def client_fn(context: Context) -> ExecuTorchClient:
        train, test, personal = map(context.node_config.get, ("train", "test", "personal"))
        return ExecuTorchClient(train=train, test=test, personal=str(personal or "").split())

    return client_app(client_fn)


def allow_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def read_pairs(flag: str, text: str) -> dict[str, Any]:
    """A flag's text, such as `lr=0.1 optimizer=adam`. What is no JSON value is a string."""
    found: dict[str, Any] = {}
    for pair in re.findall(r"(?:\[.*?\]|[^\s,])+", re.sub(r"\s*=\s*", "=", text)):
        key, _, value = pair.partition("=")
        if not key or not value or key in found:
            raise ConfigError(
                f"Cannot read {flag} {text!r:.200}: {key!r:.80} has no value, or comes twice. It "
                "takes name=value."
            )
        found[key] = value.strip("'")
        with contextlib.suppress(ValueError):
            found[key] = float(value)
        with contextlib.suppress(ValueError):
            found[key] = json.loads(value.lower() if value in ("True", "False") else value)
    return found


def read_settings(flag: str, text: str | None, kind: Callable[..., Any], **defaults: Any) -> Any:
    """Call `kind` with a flag's text, such as `clipping-norm=1 epsilon=8`."""
    if text is None:
        return None
    text = re.sub(r"[\w-]+(?=\s*=)", lambda name: name[0].lower().replace("_", "-"), text)
    try:
        given = {name.replace("-", "_"): value for name, value in read_pairs(flag, text).items()}
        return kind(**(defaults | given))
    except (TypeError, ValueError, ConfigError) as error:
        names = ", ".join(inspect.signature(kind).parameters).replace("_", "-") or "no settings"
        raise ConfigError(f"{flag}: {str(error).rstrip('.')}. It takes {names}.") from error


def read_node_config(text: str | None, device: Path | None) -> dict[str, Any]:
    """`--node-config` as a SuperNode reads it, with `--device`. The device's limits are checked."""
    try:
        config: dict[str, Any] = flower.app_config.parse_config_args([text] if text else None)
        if text and text.strip() and not config and not text.endswith(".toml"):
            raise ValueError("It has no key=value.")
    except Exception as error:  # Those of click, of the TOML parser and of the file.
        raise ConfigError(f"Cannot read --node-config {text!r:.200}. {error}") from error
    if device is not None:
        if DEVICE_KEY in config:
            raise ConfigError(f"Give --device or the node config's {DEVICE_KEY}, not both.")
        config[DEVICE_KEY] = str(device)
    named_device(config)
    return config


def home(node_config: Mapping[str, Any]) -> Path:
    """The device's folder, or Flower's on a node that has none."""
    device = named_device(node_config)
    return device.folder if device else Path(flower.core_utils.get_flwr_home())
