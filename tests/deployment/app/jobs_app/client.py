"""A client that a test steers through files in its node's folder."""

import ctypes
import sys
import time
from pathlib import Path

import httpx
from flwr.app import ConfigRecord, Message, RecordDict

import fedet
from fedet.node import flower
from fedet.node.connection import Connection


def data(context):
    return Path(context.node_config["data"])


def lose_answer(method):
    """The next such call reaches the SuperLink, but its answer does not come back."""
    client = flower.FleetHttpClient
    call = getattr(client, method)

    def once(self, request):
        setattr(client, method, call)
        call(self, request)
        time.sleep(3)  # The server goes on meanwhile.
        raise httpx.ReadError("The answer was lost")

    setattr(client, method, once)


def noted(self, method, *arguments, call=Connection.call):
    """Lists the node's calls in a file."""
    with Path("calls").open("a") as file:
        print(method, file=file)
    return call(self, method, *arguments)


Connection.call = noted


def steered(message, context, call_next):
    """Notes the names that a mod sees, and does what a file `hold`, `lose` or `fail` says."""
    home = data(context).parent
    names = [name for record in message.content.array_records.values() for name in record]
    (home / "seen").write_text(" ".join(names))
    if (hold := home / "hold").exists():
        seconds, *steps = map(int, hold.read_text().split())
        hold.unlink()
        time.sleep(seconds)
        for step in steps:
            ctypes.PyDLL(None).sleep(step)  # It keeps the GIL, as a step in ExecuTorch does.
    if (lose := home / "lose").exists():
        lose_answer(lose.read_text())
        lose.unlink()
    if (fail := home / "fail").exists():
        how = fail.read_text()
        fail.unlink()
        sys.exit(3) if how == "exit" else 1 / 0
    return call_next(message, context)


app = fedet.client_app(
    lambda context: fedet.ExecuTorchClient(
        train=data(context) / "train", test=data(context) / "test"
    ),
    mods=[steered],
)


@app.query()
def describe(message, context):
    visits = context.state.setdefault("visits", ConfigRecord({"count": 0}))
    visits["count"] += 1
    record = ConfigRecord({**context.run_config, **visits})
    return Message(RecordDict({"context": record}), reply_to=message)
