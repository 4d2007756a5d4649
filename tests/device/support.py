"""Nodes with device folders, under the real server, in this process."""

import numpy as np
from flwr.app import Context, RecordDict

import fedet
from fedet.simulation.grid import LocalGrid
from tests import fleet

PARTS = fleet.partitions(10, 19)


def with_limits(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "device.toml").write_text(text, encoding="utf-8")
    return fedet.Device(folder)


def nodes(root, *, key="fedet-device", program=None, **options):
    """An app whose node N has the folder `root/N`. Unless given one, it has no program."""

    def client_fn(context):
        data = PARTS[context.node_id]
        return fedet.ExecuTorchClient(program, data, data, **options)

    def serve(message, context):
        context.node_config[key] = str(root / str(context.node_id))
        return fedet.client_app(client_fn)(message, context)

    return serve


def run(app, build=fleet.mlp, *, count=2, **options):
    """A whole run. Each starts with empty contexts, as restarted SuperNodes do."""
    options = {"rounds": 1, "config": fleet.IN_ORDER} | options
    server = fedet.server_app(fleet.program(build), **options)
    server(LocalGrid.serving(app, count), Context(1, 0, {}, RecordDict(), {}))
    return server.result


def fit(client, **config):
    """One round from the program's weights: the new state, the count and the metrics."""
    start = fedet.Trainer(fleet.program()).state_dict()
    parameters = [start[name] for name in client.parameter_names]
    arrays, count, metrics = client.fit(parameters, fleet.IN_ORDER | config)
    return dict(zip(client.parameter_names, arrays, strict=True)), count, metrics


def contents(folder):
    """Each file but the log of rounds, which also records those that failed."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "rounds.jsonl")
    return {path: path.read_bytes() for path in paths}


def flip_a_bit(path):
    data = np.fromfile(path, np.uint8)
    data[-50] ^= 1
    data.tofile(path)


def sparse(path, size):
    """A file of this size that takes no room."""
    with path.open("wb") as file:
        file.truncate(size)
    return path
