"""A training step beside fedet's peers, interleaved: `python -m benchmarks.step --help`."""

import argparse
import json
import select
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import tables
from benchmarks.models import MODELS, OTHERS
from benchmarks.peers import PEERS
from benchmarks.workloads import BATCHES, WORKLOADS

GRADIENT_TOLERANCE = 5e-3
"""On the norm of all gradients. One ReLU that rounds the other way is worth about 1e-3."""
WORKLOAD_TOLERANCE = 5e-2
"""In a deep network with BatchNorm and few rows, one such ReLU is worth up to 2e-2."""
ORT_PACKAGES = ["onnxruntime-training-cpu==1.19.2", "numpy<2", "onnx<1.17", "setuptools", "peft"]
ORT_PACKAGES += ["psutil", f"torch=={torch.__version__.split('+')[0]}"]
SLICE = 0.2
"""Seconds that a peer runs before the next one has its turn."""


class Failed(Exception):
    pass


class Peer:
    """A worker process, started again if it dies."""

    def __init__(self, name, python, timeout):
        self.name, self.timeout, self.process = name, timeout, None
        self.command = [python, "-m", "benchmarks.peers", name]

    def ask(self, *request):
        if self.process is None:
            pipes = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.DEVNULL,
            }
            self.process = subprocess.Popen(self.command, text=True, **pipes)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        ready = select.select([self.process.stdout], [], [], self.timeout)[0]
        if not (line := ready and self.process.stdout.readline()):
            self.stop()
            raise Failed("crashes" if ready else "times out")
        reply = json.loads(line)
        if "error" in reply:
            print(f"  {self.name}: {reply['error']}", file=sys.stderr)
            raise Failed("no export" if request[0] == "prepare" else "no run")
        return reply["result"]

    def prepare(self, model, size, cache, momentum):
        """Export or compile. A rival's failure is slow to come, so it is cached like its export."""
        known = cache / f"{model}.{self.name}.{self.timeout:g}.failed"
        if known.exists():
            raise Failed(known.read_text())
        try:
            return self.ask("prepare", model, size, str(cache), momentum)
        except Failed as failure:
            if not self.name.startswith("fedet"):
                known.write_text(str(failure))
            raise

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None


def onnxruntime_python(cache):
    """It needs NumPy 1, so it gets an environment of its own."""
    python = cache / "onnxruntime" / "bin" / "python"
    if not python.exists():
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        subprocess.run(
            [uv, "venv", "-q", "--python", sys.executable, python.parents[1]], check=True
        )
        subprocess.run([uv, "pip", "install", "-q", "--python", python, *ORT_PACKAGES], check=True)
    return str(python)


def matrix_peak():
    """The best FLOP/s of one thread on square matrix products."""
    torch.set_num_threads(1)
    a, samples = torch.randn(768, 768), []
    for _ in range(60):
        start = time.perf_counter()
        a @ a
        samples.append(time.perf_counter() - start)
    return 2 * 768**3 / min(samples)


def interleave(peers, action, rounds):
    """Seconds for each peer, a sample a round. A slow rival sits out the later rounds."""
    first = {peer: peer.ask("time", action, 1) for peer in peers}
    least = 4 if action == "train" else 1  # fit's own set-up is paid once an epoch, not a step.
    first |= {p: p.ask("time", action, 10 * least) for p, t in first.items() if t < SLICE / 20}
    counts = {p: max(round(SLICE / t), least if t < 0.3 else 1) for p, t in first.items()}
    rivals = [peer for peer in peers if not peer.name.startswith(("eager", "fedet"))]
    turns = {peer: 0 if first[peer] > 5 else 3 for peer in rivals if first[peer] > 0.5}
    samples = {peer.name: [first[peer]] if turns.get(peer) == 0 else [] for peer in peers}
    for turn in range(rounds):
        for peer in peers:
            if turn < turns.get(peer, rounds):
                time.sleep(0.01)  # Lets the last peer's threads stop spinning.
                samples[peer.name].append(peer.ask("time", action, counts[peer]))
    return samples


def measure(peers, model, size, options):
    facts, working, own = {}, [], model in WORKLOADS and "of each workload"
    for peer in peers:
        try:
            facts[peer.name] = peer.prepare(model, size, options.cache, options.momentum)
            facts[peer.name] |= peer.ask("check")
            if not facts[peer.name]["error"] < (WORKLOAD_TOLERANCE if own else GRADIENT_TOLERANCE):
                raise Failed("wrong")
            working.append(peer)
        except Failed as failure:
            facts[peer.name] = {"failed": str(failure)}
    for threads in options.threads:
        for peer in working:
            peer.ask("load", threads)
        row = {"model": model, "batch": own or size, "threads": threads, "facts": facts}
        row["train"] = interleave(working, "train", options.rounds)
        if (own or size == options.batches[0]) and threads == options.threads[0]:
            row["evaluate"] = interleave(
                [p for p in working if p.name in ("eager", "fedet")],
                "evaluate",
                min(options.rounds, 5),
            )
        medians = {name: f"{statistics.median(s) * 1e3:.2f} ms" for name, s in row["train"].items()}
        print(model, f"batch {size}, {threads} thread(s):", medians, file=sys.stderr)
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *OTHERS], default=list(MODELS))
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS, metavar="NAME",
        help="in place of --models, those of devices at their own batch sizes (default: all)",
    )  # fmt: skip
    usual = [name for name in list(PEERS)[2:] if name != "fedet+pack"]
    parser.add_argument("--peers", nargs="*", choices=list(PEERS)[2:], default=usual)
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 8])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--momentum", type=float, default=0.9)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one export")
    parser.add_argument("--cache", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to write")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    peers = [
        Peer(
            name,
            onnxruntime_python(options.cache) if name == "onnxruntime" else sys.executable,
            options.timeout,
        )
        for name in ("eager", "fedet", *options.peers)
    ]
    cases = [(model, size) for size in options.batches for model in options.models]
    if options.workloads is not None:
        cases = [(name, BATCHES[name]) for name in options.workloads or WORKLOADS]
    results = {"peak": matrix_peak(), "rows": []}
    try:
        for model, size in cases:
            results["rows"] += measure(peers, model, size, options)
            (options.cache / "results.json").write_text(json.dumps(results))
    finally:
        for peer in peers:
            peer.stop()
    print(tables.markdown(results))
    if options.chart:
        tables.chart(results, options.chart)


if __name__ == "__main__":
    main()
