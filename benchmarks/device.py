"""What a device pays: for a fresh process, as each message is, and for the environment on disk.

python -m benchmarks.device [--env FOLDER]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

STEP = """
import fedet
from fedet.data import load_arrays

fedet.Trainer(fedet.load("lenet.pte"), threads=1).fit(load_arrays("data"), momentum=0.9)
"""
MESSAGE = """
from pathlib import Path

import flwr.supernode.runtime.run_clientapp  # All that a SuperNode's app process imports.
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
from fedet.wire.delivery import Courier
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
config = ConfigRecord({"momentum": 0.9, **Courier(program).offer})
content = RecordDict({"arrays": fedet.initial_arrays(program), "config": config})
Path("request").write_bytes(serde.message_to_proto(Message(content, 1, "train")).SerializeToString())
"""


def run(python, script, folder):
    """The peak resident megabytes and the CPU seconds of one process.

    Linux starts a child's peak at its parent's, so this process must import nothing large.
    """
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "0"}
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
            subprocess.run(install, env=os.environ | {"PYTHON": sys.executable}, check=True)
        run(sys.executable, PREPARE, folder)
        cases = {
            "fedet: import, load `lenet`, one step": (env / "bin" / "python", STEP),
            "fedet: the same with Flower, for a whole message": (env / "bin" / "python", MESSAGE),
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
        print(f"\nThe device's environment takes {megabytes(env):,.0f} MB.")
        print(f"This one, with PyTorch, takes {megabytes(sys.prefix):,.0f} MB.")


if __name__ == "__main__":
    main()
