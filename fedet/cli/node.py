"""``fedet node``."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

import fedet
from fedet.cli.common import given
from fedet.errors import ConfigError


def _recall(context: Context, device: Path | None) -> Path | None:
    """The flags that the device's folder holds are the defaults."""
    if device is not None:
        from fedet.node.joining import saved_flags

        context.default_map = saved_flags(device.expanduser())
        if unknown := context.default_map.keys() - {each.name for each in context.command.params}:
            raise ConfigError(f"The node.toml in {device} has the unknown flag {min(unknown)!r}.")
    return device


def node(
    context: Context,
    join: Annotated[
        Path | None, Option(help="An invite. The folder keeps it, and the other flags too.")
    ] = None,
    superlink: Annotated[
        str, Option(metavar="HOST:PORT", help="The SuperLink's Fleet API.")
    ] = "127.0.0.1:8000",
    root_certificates: Annotated[
        Path | None, Option(help="The PEM file of the CA that vouches for the SuperLink.")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="Connect without TLS.")] = False,
    auth_supernode_private_key: Annotated[
        Path | None, Option(help="The node's private key, in OpenSSH's format.")
    ] = None,
    node_config: Annotated[
        str | None, Option(help="As a SuperNode's: 'key=\"text\" number=1', or a .toml file.")
    ] = None,
    device: Annotated[
        Path | None,
        Option(is_eager=True, callback=_recall, help="The device's folder, for all that it keeps."),
    ] = None,
    app: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="A ClientApp that is installed here.")
    ] = None,
    train: Annotated[Path | None, Option(help="With no app: the examples to train on.")] = None,
    test: Annotated[Path | None, Option(help="With no app: the examples to score.")] = None,
    newest_rows: Annotated[
        int | None, Option(min=1, help="With no app: train on only this many of the last examples.")
    ] = None,
    personal: Annotated[
        list[str] | None,
        Option(help="With no app: a pattern for tensors that stay here. May be repeated."),
    ] = None,
    require_secagg: Annotated[
        bool,
        Option(
            "--require-secagg",
            "--require-strong-masks",
            help="With no app: send updates only through SecAgg+ with strong masks.",
        ),
    ] = False,
    record_dp: Annotated[
        str | None,
        Option(help="With no app: DP-SGD, as in 'clipping-norm=1 target-epsilon=3'."),
    ] = None,
    local_dp: Annotated[
        str | None,
        Option(help="With no app: noise each update, as in 'clipping-norm=1 epsilon=8'."),
    ] = None,
    idle_seconds: Annotated[
        float, Option(min=1, help="Unload the program after this long with no request.")
    ] = 60,
    heartbeat: Annotated[
        int, Option(min=10, max=1800, help="Count as offline after twice this many seconds.")
    ] = 30,
    max_retries: Annotated[
        int | None, Option(min=0, help="Exit after this many retries of a call.")
    ] = None,
    max_wait_time: Annotated[
        float | None, Option(min=0, help="Exit after this many seconds with no SuperLink.")
    ] = None,
    systemd: Annotated[
        bool, Option("--systemd", help="Write a systemd unit that runs this node, and exit.")
    ] = False,
) -> None:
    """Join a fleet or a SuperLink as one small process, in place of flower-supernode."""
    from fedet.node.pacing import Shutdown

    shutdown = Shutdown()
    shutdown.listen()  # Before the imports, which take seconds on a small board.

    from fedet.client.context import DEVICE_KEY, default_folder, named_device
    from fedet.node import apps, joining
    from fedet.node.connection import Settings
    from fedet.node.loop import Node
    from fedet.runtime import bindings

    protections = {
        "require_secagg": require_secagg,
        "record_dp": apps.read_settings("--record-dp", record_dp, fedet.RecordDP),
        "local_dp": apps.read_settings("--local-dp", local_dp, fedet.LocalDP),
    }
    if app and (train or test or newest_rows or personal or any(protections.values())):
        raise ConfigError(
            "--train, --test, --personal and the flags for privacy are for a node with no --app. "
            "An app sets its own. A node that has joined also keeps flags in its node.toml."
        )
    if not (app or train or test):
        raise ConfigError("Name the node's examples with --train and --test, or an --app.")
    flags = {
        k: v
        for k, v in given(context, or_saved=True).items()
        if k not in ("join", "device", "systemd")
    }
    if (join or systemd) and device is None:
        raise ConfigError("--join and --systemd need --device, the folder that keeps the flags.")
    folder = Path(device or "").expanduser()
    if join:
        typed = given(context)
        invited = joining.accept(join.expanduser(), folder, "auth_supernode_private_key" in typed)
        flags |= {name: value for name, value in invited.items() if name not in typed}
    settings = Settings(
        address=flags.get("superlink", superlink),
        insecure=insecure,
        root_certificates=_path(flags.get("root_certificates")),
        private_key=_path(flags.get("auth_supernode_private_key")),
        heartbeat=heartbeat,
        max_retries=max_retries,
        max_wait_time=max_wait_time,
    )
    bindings.prefer_lean()
    config = apps.read_node_config(node_config, device)
    if not (app or settings.private_key or named_device(config)):  # Its id changes with each start.
        places = (path and str(path.expanduser().absolute()) for path in (train, test))
        config[DEVICE_KEY] = str(default_folder(*places, sorted(config.items())))
    if app:
        served = apps.installed_app(app)
    else:
        served = apps.app_on_files(train, test, newest_rows, personal or (), **protections)
    if join or systemd:
        joining.save_flags(folder, flags)
    if systemd:
        from fedet.node.systemd import install

        arguments = ["node", "--device", str(folder.absolute())]
        fixed = ["device.toml", joining.FLAGS, joining.AUTHORITY]
        print(install(arguments, folder, fixed))
    else:
        Node(served, settings, config, idle_seconds, shutdown).run()


def _path(text: str | Path | None) -> Path | None:
    return None if text is None else Path(text)
