"""fedet's client under Flower's own simulation engine, with a stock strategy.

Run it with `python simulations/flower_engine.py`. It needs `pip install '.[demo,ray]'`.
"""

import os
import site
import tempfile
from pathlib import Path

# Unless told otherwise before import, Flower and Ray report usage, and Ray listens to the network.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import torch
from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn

import fedet
from fedet.data import digits, iid

CLIENTS = 4
ROUNDS = 5


def main(folder: Path) -> None:
    train, test = digits()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    batch = tuple(torch.from_numpy(array[:32]) for array in train)
    path = folder / "model.pte"
    fedet.export(model, nn.CrossEntropyLoss(), batch).save(path)

    def client_fn(context: Context) -> fedet.ExecuTorchClient:
        index = context.node_config["partition-id"]
        return fedet.ExecuTorchClient(
            path, train=iid(train, CLIENTS)[index], test=iid(test, CLIENTS)[index]
        )

    server = ServerApp()

    @server.main()
    def _(grid: Grid, context: Context) -> None:
        result = FedAvg(min_train_nodes=CLIENTS, min_evaluate_nodes=CLIENTS).start(
            grid=grid,
            initial_arrays=fedet.initial_arrays(path),
            num_rounds=ROUNDS,
            train_config=ConfigRecord({"local-epochs": 3, "lr": 0.1, "momentum": 0.9}),
        )
        print(f"Accuracy: {result.evaluate_metrics_clientapp[ROUNDS]['accuracy']:.2%}")

    run_simulation(
        server_app=server,
        client_app=fedet.client_app(client_fn),
        num_supernodes=CLIENTS,
        backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0.0}},
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        # Unless its home has this file, Ray probes cloud metadata addresses, even with reports off.
        Path(temporary, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=temporary)
        main(Path(temporary))
