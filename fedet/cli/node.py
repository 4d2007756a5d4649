"""``fedet node``."""

from pathlib import Path
from typing import Annotated

from typer import Option

import fedet
from fedet.errors import ConfigError


def node(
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
        Path | None, Option(help="The device's folder, for its limits, programs and state.")
    ] = None,
    app: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="A ClientApp that is installed here.")
    ] = None,
    train: Annotated[Path | None, Option(help="With no app: the examples to train on.")] = None,
    test: Annotated[Path | None, Option(help="With no app: the examples to score.")] = None,
    personal: Annotated[
        list[str] | None,
        Option(help="With no app: a pattern for tensors that stay here. May be repeated."),
    ] = None,
    require_secagg: Annotated[
        bool, Option("--require-secagg", help="With no app: send updates only through SecAgg+.")
    ] = False,
    require_strong_masks: Annotated[
        bool,
        Option("--require-strong-masks", help="With no app: require SecAgg+'s strong masks."),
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
) -> None:
    """Join a SuperLink as one small process, in place of flower-supernode."""
    from fedet.node.pacing import Shutdown

    shutdown = Shutdown()
    shutdown.listen()  # Before the imports, which take seconds on a small board.

    from fedet.node import apps
    from fedet.node.connection import Settings
    from fedet.node.loop import Node
    from fedet.runtime import bindings

    protections = {
        "require_secagg": require_secagg,
        "require_strong_masks": require_strong_masks,
        "record_dp": apps.read_settings("--record-dp", record_dp, fedet.RecordDP),
        "local_dp": apps.read_settings("--local-dp", local_dp, fedet.LocalDP),
    }
    if app and (train or test or personal or any(protections.values())):
        raise ConfigError(
            "--train, --test, --personal and the flags for privacy are for a node with no --app. "
            "An app sets its own."
        )
    if not (app or train or test):
        raise ConfigError("Name the node's examples with --train and --test, or an --app.")
    settings = Settings(
        address=superlink,
        insecure=insecure,
        root_certificates=root_certificates,
        private_key=auth_supernode_private_key,
        heartbeat=heartbeat,
        max_retries=max_retries,
        max_wait_time=max_wait_time,
    )
    bindings.prefer_lean()
    config = apps.read_node_config(node_config, device)
    if app:
        served = apps.installed_app(app)
    else:
        served = apps.app_on_files(train, test, personal or (), **protections)
    Node(served, settings, config, idle_seconds, shutdown).run()
