"""What a node runs: a `ClientApp` that is installed on the device, or one made from flags."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.clientapp import ClientApp

from fedet.client.app import client_app
from fedet.client.client import ExecuTorchClient
from fedet.client.context import DEVICE_KEY, named_device
from fedet.errors import ConfigError
from fedet.wire import flower


def installed_app(reference: str) -> ClientApp:
    """The app at `module:name`. The module may also be in the current folder."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ConfigError(f"--app is {reference!r}, but must be like my_app.client:app.")
    sys.path.append(str(Path.cwd()))
    try:
        app = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ConfigError(f"Cannot load the app {reference}: {error!r}.") from error
    if not isinstance(app, ClientApp):
        raise ConfigError(
            f"{reference} is a {type(app).__name__}, not a ClientApp. Make one with "
            "fedet.client_app(client_fn)."
        )
    return app


def app_on_files(
    train: Path | None, test: Path | None, personal: Sequence[str], **protections: Any
) -> ClientApp:
    """An app for the server's program. It opens the files for each request, so they may grow."""
    train, test = (path and path.expanduser() for path in (train, test))
    for path in (train, test):
        if path is not None and not path.exists():
            raise ConfigError(f"There is no data at {path}.")
    return client_app(
        lambda _: ExecuTorchClient(train=train, test=test, personal=personal),
        **protections,
    )


def read_settings(flag: str, text: str | None, kind: Any) -> Any:
    """Build the dataclass `kind` from a flag's text, such as `clipping-norm=1 epsilon=8`."""
    if text is None:
        return None
    names, given = [field.name for field in dataclasses.fields(kind)], {}
    try:
        for pair in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split():
            key, _, value = pair.partition("=")
            if (name := key.lower().replace("-", "_")) not in names or name in given:
                raise ValueError(f"{key!r} is unknown, or comes twice")
            given[name] = int(value) if value.isdecimal() else float(value)
        return kind(**given)
    except (TypeError, ValueError, ConfigError) as error:
        raise ConfigError(
            f"Cannot read {flag} {text!r:.200}: {str(error).rstrip('.')}. It takes name=number "
            f"for {', '.join(names).replace('_', '-')}."
        ) from error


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
