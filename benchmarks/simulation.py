"""Simulation beside Flower's and Apple's pfl, and with up to a million clients. Prints Markdown.

    python -m benchmarks.simulation
    python -m benchmarks.simulation --parts scale population

The parts:
    demo        `fedet demo` on Fashion-MNIST beside the peers, from start to end
    scale       the cost of one of 10,000 small clients, and how much of it is training
    peers       LeNet over 10,000 small clients beside the peers
    population  1,000,000 clients beside 10,000, under both of Flower's families of strategy

Each job is a fresh process. With --repeats they take turns, and the fastest counts. Linux only.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.tables import table
from fedet.data import dirichlet, fashion_mnist
from fedet.simulation.workers.processes import usable_cores

ROOT = Path(__file__).parents[1]
PFL = "pfl==0.6.0"
PEERS = {"flower": f"Flower {version('flwr')} with PyTorch", "pfl": PFL.replace("==", " ")}
MODELS = {"tiny": "Tiny", "lenet": "LeNet"}
PRIVATE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def prepare(folder, data_dir):
    """Write the demo's data and split, ready for the peers to read."""
    train, test = fashion_mnist(data_dir)
    parts = [part.take(np.arange(len(part))) for part in dirichlet(train, 10, alpha=0.5, seed=0)]
    for name, pair in {"train": train, "test": test, **dict(enumerate(parts))}.items():
        for axis, array in zip("xy", pair, strict=True):
            np.save(folder / f"{name}-{axis}.npy", array)
    # Unless its home has this file, Ray probes cloud metadata addresses, even with reports off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")


def pfl_python(cache):
    """Its pins clash with Flower's, so it gets an environment of its own, on the same torch."""
    python, ready = cache / "pfl" / "bin" / "python", cache / "pfl" / "ready"
    packages = [PFL, f"torch=={version('torch').split('+')[0]}"]
    if not ready.exists() or ready.read_text() != str(packages):
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        create = [uv, "venv", "-q", "--clear", "--python", sys.executable, python.parents[1]]
        install = [uv, "pip", "install", "-q", "--compile-bytecode", "--python", python, *packages]
        for command in (create, install):
            subprocess.run(command, check=True)
        ready.write_text(str(packages))
    return python


def run(folder, python, *arguments, ranks=1):
    """Run a module to its end. Returns each line of its output, with the time at which it came."""
    command, meeting = [python, "-u", "-m", *map(str, arguments)], folder / "rendezvous"
    meeting.unlink(missing_ok=True)
    shared = os.environ | PRIVATE | {"HOME": str(folder), "PYTHONPATH": str(ROOT)}
    shared |= {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": str(ranks), "RENDEZVOUS": str(meeting)}
    shared.pop("RAY_ADDRESS", None)
    started = time.perf_counter()
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context(tempfile.TemporaryFile("w+")), []
        for rank in range(ranks):
            pipes = {"stdout": log if rank else subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(
                command, env=shared | {"RANK": str(rank)}, text=True, **pipes
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        lines = [(time.perf_counter() - started, line) for line in processes[0].stdout]
        if any(process.wait() for process in processes):
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-4000:]}")
    return lines


def timed_rounds(rounds, *arguments, **options):
    started = time.perf_counter()
    lines = [(at, line) for at, line in run(*arguments, **options) if line.startswith("round ")]
    if len(lines) != rounds:
        sys.exit(f"{arguments} ran {len(lines)} rounds of {rounds}.")
    times, accuracy = [at for at, _ in lines], re.search(r"accuracy (\S+)", lines[-1][1])
    return {
        "seconds": time.perf_counter() - started,
        "first": times[0],
        "later": statistics.mean(b - a for a, b in itertools.pairwise(times)),
        "accuracy": accuracy and float(accuracy[1]),
    }


def scale_job(folder, **settings):
    """A job of `simulation_scale`, by default on 100 of 10,000 clients a round."""
    usual = {"clients": 10_000, "cohort": 100, "workers": usable_cores(), "family": "Message"}
    settings = usual | {"lazy": False} | settings
    export(folder, settings["model"])
    command = (sys.executable, "benchmarks.simulation_scale", folder, json.dumps(settings))
    return lambda: json.loads(run(folder, *command)[-1][1])


def export(folder, name):
    if not (path := folder / f"{name}.pte").exists():
        from torch import nn

        import fedet
        from benchmarks.models import classifier, lenet

        tiny = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
        model, loss, batch = lenet() if name == "lenet" else classifier(tiny, (16,))
        fedet.export(model, loss, batch(32)).save(path)


def peer_job(folder, options, peer, job, rounds):
    cores = usable_cores()
    python, ranks = (pfl_python(options.cache), cores) if peer == "pfl" else (sys.executable, 1)
    arguments = (python, "benchmarks.simulation_peers", peer, job, folder, rounds, cores)
    return functools.partial(timed_rounds, rounds, folder, *arguments, ranks=ranks)


def fastest(jobs, repeats):
    results = {name: [] for name in jobs}
    for _, (name, job) in itertools.product(range(repeats), jobs.items()):
        results[name].append(job())
        print(f"{name}: {results[name][-1]}", file=sys.stderr)
    return {name: min(runs, key=lambda each: each["seconds"]) for name, runs in results.items()}


def workers_of(count):
    return f"{count} worker{'s' * (count > 1)}"


def side_by_side(folder, options):
    cores, rounds = usable_cores(), options.rounds
    job = functools.partial(timed_rounds, rounds, folder)
    demo = ["fedet", "demo", "--dataset", "fashion-mnist", "--rounds", rounds, "--output", folder]
    demo += ["--data-dir", options.data_dir] if options.data_dir else []
    names = {count: f"fedet, {workers_of(count)}" for count in (cores, 2, 1)}
    jobs = {
        name: functools.partial(job, sys.executable, *demo, "--workers", count)
        for count, name in names.items()
    }
    for peer in options.peers:
        jobs[PEERS[peer]] = peer_job(folder, options, peer, "demo", rounds)
    results = fastest(jobs, options.repeats)
    ours, one, two = (results[names[count]] for count in (cores, 1, 2))
    rows = [
        [
            name,
            f"{result['seconds']:.1f}",
            f"{result['seconds'] / ours['seconds']:.2f}",
            f"{result['first']:.1f}",
            f"{result['later']:.2f}",
            f"{result['accuracy']:.1%}",
        ]
        for name, result in results.items()
    ]
    title = f"The Fashion-MNIST demo: LeNet, 10 clients, {rounds} rounds, {cores} cores"
    header = ["Simulator", "Start to end, s", "Over fedet's", "To the end of round 1, s"]
    return (
        f"{table(title, [*header, 'A later round, s', 'Accuracy'], rows)}\n\n"
        f"fedet's time includes its export. Two workers run a round "
        f"{one['later'] / two['later']:.2f} times as fast as one, and the whole job "
        f"{one['seconds'] / two['seconds']:.2f} times."
    )


def milliseconds(*seconds):
    return [f"{each * 1e3:.2f}" for each in seconds]


def scale(folder, options):
    cores = usable_cores()
    runs = [(model, 10_000, workers) for model in MODELS for workers in sorted({1, cores})]
    jobs = {
        # A round of 100 clients is a whole epoch, so it takes a hundred times the training.
        (model, clients, workers): scale_job(
            folder,
            model=model,
            clients=clients,
            workers=workers,
            rounds=options.scale_rounds if clients > 100 else 3,
        )
        for model, clients, workers in [*runs, ("lenet", 100, cores)]
    }
    rows = [
        [
            MODELS[model],
            f"{clients:,}",
            str(workers),
            *milliseconds(each["seconds"], each["cpu"], each["training"]),
            *milliseconds(each["cpu"] - each["training"]),
            f"{each['memory'] / 1e6:,.0f}",
        ]
        for (model, clients, workers), each in fastest(jobs, options.repeats).items()
    ]
    header = ["Model", "Clients", "Workers", "A client, ms", "Its CPU time, ms"]
    header += ["Of that training, ms", "Overhead, ms", "Peak memory, MB"]
    return table(f"Fashion-MNIST, 100 clients a round, {cores} cores", header, rows)


def beside_peers(folder, options):
    def per_client(job):
        return lambda: {"seconds": job()["later"] / 100}

    jobs = {"fedet": scale_job(folder, model="lenet", rounds=options.scale_rounds)}
    for peer in options.peers:
        # With this many nodes, a round of Flower's takes many seconds.
        rounds = min(options.scale_rounds, 3) if peer == "flower" else options.scale_rounds
        jobs[PEERS[peer]] = per_client(peer_job(folder, options, peer, "scale", rounds))
    times = {name: each["seconds"] for name, each in fastest(jobs, options.repeats).items()}
    rows = [[name, *milliseconds(t), f"{t / times['fedet']:.1f}"] for name, t in times.items()]
    title = f"LeNet, 100 of 10,000 clients a round, {usable_cores()} cores"
    return table(title, ["Simulator", "A client, ms", "Over fedet's"], rows)


def population(folder, options):
    settings = {"model": "tiny", "cohort": 1000, "lazy": True, "rounds": 5}
    jobs = {
        (family, clients): scale_job(folder, family=family, clients=clients, **settings)
        for family, clients in itertools.product(("Message", "legacy"), (10_000, 1_000_000))
    }
    results = fastest(jobs, options.repeats)
    rows = [
        [
            f"{family} `FedAvg`",
            f"{clients:,}",
            *milliseconds(each["seconds"], each["cpu"]),
            f"{each['seconds'] / results[family, 10_000]['seconds']:.2f}",
            f"{each['memory'] / 1e6:,.0f}",
        ]
        for (family, clients), each in results.items()
    ]
    header = ["Strategy", "Clients", "A client, ms", "Its CPU time, ms", "Over the time at 10,000"]
    title = f"The tiny model, 1,000 clients a round, {usable_cores()} cores"
    return table(title, [*header, "Peak memory, MB"], rows)


def main():
    parts = {"demo": side_by_side, "scale": scale, "peers": beside_peers, "population": population}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=15, help="of the demo job")
    parser.add_argument("--scale-rounds", type=int, default=20, help="of 10,000 clients")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--data-dir", type=Path, help="a folder with Fashion-MNIST's IDX files")
    parser.add_argument("--cache", type=Path, default=ROOT / "build" / "benchmark")
    options = parser.parse_args()
    if min(options.rounds, options.scale_rounds) < 2 or options.repeats < 1:
        parser.error("it takes at least 2 rounds and 1 repeat")
    with tempfile.TemporaryDirectory(prefix="fedet-") as temporary:
        prepare(Path(temporary), options.data_dir)
        for part in options.parts:
            print(parts[part](Path(temporary), options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
