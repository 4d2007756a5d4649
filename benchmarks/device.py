"""What a fleet's devices and its server pay: `fedet node` beside Flower's SuperNode.

python -m benchmarks.device [--env FOLDER] [PART...]
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import psutil
import torch
from torch import nn

import fedet
from benchmarks.crowd import Crowd, rest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples" / "fleet"))

from loopback import Fleet  # noqa: E402
from prepare import prepare  # noqa: E402

MIB = 2**20
WARM_UP = 2  # Rounds. The first delivers the program.
IDLE_SECONDS = 30
TRAINING = "--personal", "norm.*", "--config", "local-epochs=2 lr=0.05 momentum=0.9"


class Usage:
    """The memory and CPU time of a process and all below it."""

    def __init__(self, pid):
        self.root, self._peak = psutil.Process(pid), 0

    def _total(self, measure):
        total = 0
        for process in [self.root, *self.root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def resident(self):
        size = self._total(lambda process: process.memory_info().rss) / MIB
        self._peak = max(self._peak, size)
        return size

    def peak(self):
        """The kernel's own mark for one process, or the highest sample of several together."""
        status = Path(f"/proc/{self.root.pid}/status").read_text()
        return max(self._peak, int(status.split("VmHWM:")[1].split()[0]) / 1024)

    def cpu(self):
        """Children that have ended count too."""
        return self._total(lambda process: sum(process.cpu_times()[:4]))


@contextlib.contextmanager
def running(env, nodes=2):
    """A fleet that is being served, and the example's data for `nodes` nodes."""
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), nodes)
        with Fleet(folder, env) as fleet:
            fleet.serve()
            yield fleet


def train(fleet, rounds, node="node0", *options, supernode=False):
    """One node's `Usage`, and its CPU time, resident size and record at the end of each round."""
    if supernode:
        fleet.start_supernode(node)
    else:
        fleet.add(node)
        fleet.start_node(node, *options)
    usage, marks, run = (
        Usage(fleet.processes[node].pid),
        [],
        len(list(fleet.hub.glob("runs/*"))) + 1,
    )
    scoring = [] if "--record-dp" in options else ["--evaluate-clients"]  # It gives no scores.
    fleet.start_training("--rounds", rounds, "--fresh", *TRAINING, *scoring)

    def is_done():
        size = usage.resident()
        marks.extend((usage.cpu(), size, record) for record in fleet.rounds(run)[len(marks) :])
        return len(marks) == rounds

    fleet.wait_until(is_done, 600 + 60 * rounds, needs="train")
    fleet.processes["train"].wait(600)
    if failures := [failure for *_, record in marks for failure in record["failures"]]:
        sys.exit(f"A round failed: {failures[0]}")
    return usage, marks


def beside_a_supernode(env, args):
    results = []
    with running(env) as fleet:
        for node, supernode in (("node0", False), ("node1", True)):
            usage, marks = train(fleet, WARM_UP + args.rounds, node, supernode=supernode)
            cpu = (marks[-1][0] - marks[WARM_UP - 1][0]) / args.rounds
            wall = statistics.mean(record["seconds"] for *_, record in marks[WARM_UP:])
            time.sleep(15)  # By then a node looks for requests at its slowest.
            before = usage.cpu()
            time.sleep(IDLE_SECONDS)
            results.append((usage.peak(), cpu, wall, (usage.cpu() - before) / IDLE_SECONDS))
            fleet.processes[node].terminate()
            fleet.processes[node].wait(60)
    peak, cpu, wall, idle = zip(*results, strict=True)
    yield "Peak RSS", *(f"{size:.0f} MiB" for size in peak)
    for name, (own, stock) in (("CPU for", cpu), ("Wall time of", wall)):
        yield f"{name} a round", f"{own:.2f} s, 1/{stock / own:.1f}", f"{stock:.2f} s"
    yield "Idle, of a core", *(f"{share:.2%}" for share in idle)


def larger_model(env, args):
    width = 3400
    layers = OrderedDict(
        flatten=nn.Flatten(), first=nn.Linear(64, width), norm=nn.LayerNorm(width),
        second=nn.Linear(width, width), act=nn.Tanh(), head=nn.Linear(width, 10),
    )  # fmt: skip
    model, batch = nn.Sequential(layers), (torch.randn(32, 1, 8, 8), torch.arange(32) % 10)
    program = fedet.export(model, nn.CrossEntropyLoss(), batch)
    weights = sum(weight.nbytes for weight in model.parameters()) / MIB
    with running(env, 20) as fleet:
        program.save(fleet.folder / "model.pte")
        usage, _ = train(fleet, 3)
        peak = usage.peak()
        time.sleep(66)
        idle = usage.resident()
    yield f"Peak RSS with {weights:.0f} MiB of weights", f"{peak:.0f} MiB", ""
    yield "The same node after an idle minute", f"{idle:.0f} MiB", ""


def under_dp(env, args):
    """The example's model with GroupNorm, with and without a target ε and the owner's cap."""
    layers = OrderedDict(
        conv=nn.Conv2d(1, 8, 3, padding=1, bias=False), norm=nn.GroupNorm(2, 8), relu=nn.ReLU(),
        flatten=nn.Flatten(), head=nn.Linear(8 * 8 * 8, 10),
    )  # fmt: skip
    batch = torch.randn(32, 1, 8, 8), torch.arange(32) % 10
    program = fedet.export(nn.Sequential(layers), nn.CrossEntropyLoss(), batch, per_example=True)
    with running(env) as fleet:
        program.save(fleet.folder / "model.pte")
        plain = train(fleet, args.rounds)[0].peak()
        fleet.processes["node0"].terminate()
        fleet.processes["node0"].wait(60)
        (device := fedet.Device(fleet.folder / "node1" / "device")).install(program)
        (device.folder / "device.toml").write_text("max-epsilon = 4")
        options = ["--train", fleet.folder / "node1/data/train", "--personal", "norm.*"]
        options += ["--record-dp", "clipping-norm=1 target-epsilon=3"]
        private, spent = train(fleet, args.rounds, "node1", *options)[0].peak(), device.epsilon
    outcome = f"{private:.0f} MiB, and {plain:.0f} MiB without"
    yield f"Peak RSS under record-level DP, to ε = {spent:.2f}", outcome, ""


def long_run(env, args):
    with running(env) as fleet:
        _, marks = train(fleet, args.long_rounds)
    sizes = [size for _, size, _ in marks[WARM_UP:]]
    spread = f"{min(sizes):.1f} to {max(sizes):.1f} MiB"
    yield f"RSS over {args.long_rounds} rounds", spread, ""


def many_nodes(env, args):
    with running(env, args.nodes) as fleet:
        for node in fleet.add(*(f"node{index}" for index in range(args.nodes))):
            fleet.start_node(node)
        flags = "--rounds", 10, "--min-clients", args.nodes, "--evaluate-clients"
        fleet.command("train", "model.pte", *flags, *TRAINING)
        rounds = fleet.rounds()
    whole = sum(len(r["participants"]) == args.nodes and not r["failures"] for r in rounds)
    outcome = f"{whole} with all, in {sum(record['seconds'] for record in rounds):.0f} s"
    yield f"10 rounds of {args.nodes} nodes", outcome, ""


def server_at_rest(env, args):
    def measure():
        usage = Usage(fleet.processes["serve"].pid)
        before = usage.cpu()
        time.sleep(40)  # Each node looks for requests twice in this time.
        return (usage.cpu() - before) / 40, usage.resident()

    with running(env) as fleet:
        share, size = asyncio.run(rest(fleet, args.idle_nodes, measure))
    outcome = (
        f"{args.idle_nodes / share:,.0f} ({share:.0%} and {size:.0f} MiB for {args.idle_nodes:,})"
    )
    yield "Idle nodes that one core of the server serves", outcome, ""


def server_in_rounds(env, args):
    """The model has 15 values, so that the figures are those of the calls."""
    batch = torch.randn(8, 4), torch.arange(8) % 3
    program = fedet.export(nn.Linear(4, 3), nn.CrossEntropyLoss(), batch)
    for count in args.crowds:
        with running(env) as fleet, Crowd(fleet, count) as crowd:
            program.save(fleet.folder / "model.pte")
            usage, marks, rounds = Usage(fleet.processes["serve"].pid), [], max(1, 250 // count)
            flags = "--min-clients", count, "--quorum", 1.0, "--evaluate-clients"
            fleet.start_training("--rounds", rounds + 2, *flags)
            for done in (1, rounds + 1):
                fleet.wait_until(lambda n=done, f=fleet: len(f.rounds()) >= n, 3600, needs="train")
                marks.append((usage.cpu(), crowd.calls))
            records = fleet.rounds()
        if any(len(record["participants"]) < count or record["failures"] for record in records):
            sys.exit(f"A round went without some of the {count} nodes.")
        cpu, calls = (
            (after - before) / rounds / count for before, after in zip(*marks, strict=True)
        )
        yield f"The server's CPU for a round, for each of {count} nodes", f"{cpu:.3f} s", ""
        yield f"Calls for a round, for each of {count} nodes", f"{calls:.1f}", ""


def install(env, args):
    files = (path for path in env.rglob("*") if path.is_file() and not path.is_symlink())
    yield "Install", f"{sum(path.stat().st_size for path in files) / MIB:.0f} MiB", ""


PARTS = {
    "round": beside_a_supernode,
    "large": larger_model,
    "dp": under_dp,
    "long": long_run,
    "many": many_nodes,
    "idle": server_at_rest,
    "crowd": server_in_rounds,
    "install": install,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--env", type=Path, help="one from deploy/install.sh; else one is built")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--long-rounds", type=int, default=500)
    parser.add_argument("--nodes", type=int, default=20)
    parser.add_argument("--idle-nodes", type=int, default=2000)
    parser.add_argument("--crowds", type=int, nargs="+", default=[50, 500])
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As in the systemd unit.
    with tempfile.TemporaryDirectory() as folder:
        env = args.env.resolve() if args.env else Path(folder) / "env"
        if not args.env:
            command = [ROOT / "deploy" / "install.sh", env]
            variables = os.environ | {"PYTHON": sys.executable}
            subprocess.run(command, env=variables, stdout=sys.stderr, check=True)
        print("| | `fedet node` | SuperNode |\n|---|---|---|", flush=True)
        for row in itertools.chain(*(PARTS[part](env, args) for part in args.parts or PARTS)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
