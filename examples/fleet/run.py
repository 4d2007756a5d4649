"""Bring up a fleet on loopback with fresh keys, train on it, and stop it."""

import argparse
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from loopback import Fleet

import fedet
from fedet.data import load_arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--supernodes", action="store_true", help="use these, not `fedet node`")
    parser.add_argument("--device-env", type=Path, help="run the fleet from this environment")
    parser.add_argument("--folder", type=Path, help="keep the logs and state in this new folder")
    args = parser.parse_args()
    if min(args.nodes, args.rounds) < 1:
        parser.error("--nodes and --rounds must be at least 1")
    if args.device_env and not (args.device_env / "bin" / "fedet").exists():
        parser.error(f"{args.device_env} has no fedet; build it with deploy/install.sh")
    if args.folder and (args.folder.is_file() or any(args.folder.glob("*"))):
        parser.error(f"{args.folder} is not an empty folder")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        train(folder, args.nodes, args.rounds, args.device_env, args.supernodes)


def train(folder, count, rounds, device_env, supernodes):
    print("Exporting the model.", flush=True)
    from prepare import prepare  # Imports PyTorch, which --help can do without.

    prepare(folder, count)
    with Fleet(folder, device_env) as fleet:
        fleet.serve()
        nodes = [f"node{index}" for index in range(count)]
        if not supernodes:
            fleet.add(*nodes)
        for node in nodes:
            print(f"Starting {node}.", flush=True)
            fleet.start_supernode(node) if supernodes else fleet.start_node(node)
        flags = "--rounds", rounds, "--min-clients", count, "--personal", "norm.*"
        config = "--config", "local-epochs=2 lr=0.05 momentum=0.9"
        print(fleet.command("train", "model.pte", *flags, *config, "--evaluate-clients"))
        fleet.wait_until(lambda: all(device["release"] for device in fleet.status()["devices"]))
        print(fleet.command("status"))

    # What an application on the first device would do.
    model = fedet.Device(folder / "node0" / "device").latest_model()
    x, y = load_arrays(folder / "node0" / "data" / "test")
    print(f"node0 predicts {(model.predict(x).argmax(axis=1) == y).mean():.1%} of its digits.")


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, fedet.FedetError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped.")
