"""What a device pays: for a fresh process, as each message is, and for the environment on disk.

python -m benchmarks.device [--env FOLDER]
"""

import argparse
import importlib.metadata
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each process runs as it would for someone who has set nothing.
TUNING = ("FEDET_RUNTIME", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONPATH")

STEP = """
import fedet
from fedet.data import load_arrays

fedet.Trainer(fedet.load("lenet.pte"), threads=1).fit(load_arrays("data"), momentum=0.9)
"""
MESSAGE = """
from importlib.metadata import entry_points
from pathlib import Path

# All that the process which a SuperNode starts for a message imports.
entry_points(group="console_scripts")["flwr-clientapp"].load()

from flwr.app import Context, RecordDict

import fedet
from fedet.wire.flower import MessageProto, TaskIdentity, serde

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
app = fedet.client_app(lambda _: fedet.ExecuTorchClient(train="data", threads=1))
request = serde.message_from_proto(MessageProto.FromString(Path("request").read_bytes()))
reply = app(request, Context(1, 1, {"fedet-device": "device"}, RecordDict(), {}))
assert reply.has_content(), reply.error
serde.message_to_proto(reply).SerializeToString()
"""
EAGER = """
import numpy as np
import torch

from benchmarks.models import lenet

torch.set_num_threads(1)
model, loss, _ = lenet()
x, y = (torch.from_numpy(np.load(f"data/{name}.npy")) for name in "xy")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loss(model(x), y).backward()
optimizer.step()
"""
PREPARE = """
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

import fedet
from benchmarks.models import lenet
from fedet.wire.delivery import ProgramSender
from fedet.wire.flower import TaskIdentity, serde

model, loss, make_batch = lenet()
batch = make_batch(32)
program = fedet.export(model, loss, batch)
program.save("lenet.pte")
fedet.Device("device").install(program)
Path("data").mkdir()
for name, tensor in zip("xy", batch):
    np.save(f"data/{name}.npy", tensor.numpy())

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
config = ConfigRecord({"momentum": 0.9, **ProgramSender(program).config})
content = RecordDict({"arrays": fedet.initial_arrays(program), "config": config})
request = serde.message_to_proto(Message(content, 1, "train"))
Path("request").write_bytes(request.SerializeToString())
"""


def run(python, script, folder):
    """The peak resident megabytes and the CPU seconds of one process.

    Linux starts a child's peak at its parent's, so this process must import nothing large.
    """
    environment = {name: value for name, value in os.environ.items() if name not in TUNING}
    environment["FLWR_TELEMETRY_ENABLED"] = "0"
    if python == sys.executable:
        environment["PYTHONPATH"] = str(ROOT)
    process = subprocess.Popen([python, "-c", script], cwd=folder, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"A process ended with status {process.returncode}.")
    return usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime


def megabytes(folder):
    paths = (path for path in Path(folder).rglob("*") if not path.is_symlink())
    return sum(path.stat().st_size for path in paths if path.is_file()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", type=Path, help="one from deploy/install.sh; else one is built")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        env = args.env.resolve() if args.env else Path(folder) / "env"
        if not args.env:
            install = [ROOT / "deploy" / "install.sh", env]
            subprocess.run(
                install, env=os.environ | {"PYTHON": sys.executable}, stdout=sys.stderr, check=True
            )
        run(sys.executable, PREPARE, folder)
        cases = {
            "Lean fedet: import, load `lenet`, one step": (env / "bin" / "python", STEP),
            "Lean fedet with Flower: a whole message": (env / "bin" / "python", MESSAGE),
            "fedet on torch: import, load `lenet`, one step": (sys.executable, STEP),
            "Eager PyTorch: import, build `lenet`, one step": (sys.executable, EAGER),
        }
        # In turns, so that a change in the machine's load meets all cases alike.
        turns = [[run(*case, folder) for case in cases.values()] for _ in range(args.repeats)]
        results = [
            (max(peak for peak, _ in runs), statistics.median(seconds for _, seconds in runs))
            for runs in zip(*turns, strict=True)
        ]
        print("| Fresh process | Peak memory | CPU time | Of eager's time |\n|---|---|---|---|")
        for name, (peak, seconds) in zip(cases, results, strict=True):
            print(f"| {name} | {peak:.0f} MB | {seconds:.2f} s | {seconds / results[-1][1]:.2f} |")
        torch = importlib.metadata.distribution("torch")
        build = "CUDA" if any("nvidia" in name for name in torch.requires) else "CPU"
        print(
            f"\nThe highest peak and the median time of {args.repeats} runs, at batch 32 on one "
            f"thread, with torch {torch.version} ({build} build). The device's environment takes "
            f"{megabytes(env):,.0f} MB on disk, with Flower and compiled bytecode. The development "
            f"one, with PyTorch, takes {megabytes(sys.prefix):,.0f} MB."
        )


if __name__ == "__main__":
    main()
