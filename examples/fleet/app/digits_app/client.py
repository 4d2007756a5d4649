"""The ClientApp. It names no model: the server sends the program to each node that lacks it."""

from pathlib import Path

import fedet
from digits_app import PERSONAL
from fedet.data import digits, iid


def client_fn(context):
    node = context.node_config
    if "data" in node:
        train, test = Path(node["data"]) / "train", Path(node["data"]) / "test"
    else:  # A simulated node has no files, only its number.
        train, test = (iid(part, node["num-partitions"])[node["partition-id"]] for part in digits())
    return fedet.ExecuTorchClient(train=train, test=test, personal=PERSONAL)


app = fedet.client_app(client_fn)
