"""The benchmark's jobs on the peers, neither of which imports fedet.

`benchmarks.simulation` runs this module on a folder of arrays. The job `demo` is that of
`fedet demo --dataset fashion-mnist`, on the demo's own split. The job `scale` trains 100 of 10,000
clients a round, each on six examples, and scores nothing.
"""

import dataclasses
import functools
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models import lenet

CLIENTS = {"demo": 10, "scale": 10_000}
COHORT = {"demo": 10, "scale": 100}
BATCH_SIZE = 32
LR = 0.02
MOMENTUM = 0.9


def read(folder, name):
    return tuple(torch.from_numpy(np.load(folder / f"{name}-{axis}.npy")) for axis in "xy")


def partition(job, folder, client):
    if job == "demo":
        return read(folder, client)
    arrays = (np.load(folder / f"train-{axis}.npy", mmap_mode="r") for axis in "xy")
    return tuple(torch.tensor(array[client :: CLIENTS[job]]) for array in arrays)


@torch.no_grad()
def report(number, model, test):
    """Score the model, and print the round's line as fedet does."""
    if test is None:
        print(f"round {number}")
        return
    loss = correct = 0
    for x, y in zip(test[0].split(256), test[1].split(256), strict=True):
        logits = model(x)
        loss += F.cross_entropy(logits, y, reduction="sum").item()
        correct += (logits.argmax(dim=1) == y).sum().item()
    count = len(test[1])
    print(f"round {number}  loss {loss / count:.4f}  accuracy {correct / count:.4f}")


def flower(job, folder, rounds, cores):
    """Flower's own simulation, with a single-threaded PyTorch client on each core."""
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server = ClientApp(), ServerApp()

    @client.train()
    def train(message, context):
        torch.set_num_threads(1)
        model, *_ = lenet()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        data = TensorDataset(*partition(job, folder, context.node_config["partition-id"]))
        optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)
        total = 0.0
        for x, y in DataLoader(data, BATCH_SIZE, shuffle=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(y)
        metrics = MetricRecord({"train_loss": total / len(data), "num-examples": len(data)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @server.main()
    def serve(grid, context):
        torch.manual_seed(0)
        (model, *_), test = lenet(), read(folder, "test") if job == "demo" else None

        def evaluate(number, arrays):
            if number:
                model.load_state_dict(arrays.to_torch_state_dict())
                report(number, model, test)

        strategy = FedAvg(
            fraction_train=COHORT[job] / CLIENTS[job],
            fraction_evaluate=0,
            min_train_nodes=COHORT[job],
            min_available_nodes=CLIENTS[job],
        )
        strategy.start(grid, ArrayRecord(model.state_dict()), rounds, evaluate_fn=evaluate)

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": cores, "include_dashboard": False},
    }
    run_simulation(server, client, CLIENTS[job], backend_config=backend)


def pfl(job, folder, rounds, cores):
    """One of pfl's processes, which `RANK` names. There is one on each core."""
    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    # pfl joins the process group on import. Through a file, that needs no port on any interface.
    torch.distributed.init_process_group = functools.partial(
        torch.distributed.init_process_group,
        init_method=Path(os.environ["RENDEZVOUS"]).as_uri(),
        rank=rank,
        world_size=cores,
    )
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class TrainOnly(FederatedAveraging):
        """Left alone, pfl also scores each client before and after the first round."""

        def simulate_one_user(self, model, data, context):
            context = dataclasses.replace(context, do_evaluation=False)
            return super().simulate_one_user(model, data, context)

    class Evaluate(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            if rank == 0:
                report(central_iteration + 1, module, test)
            return False, Metrics()

    def shuffled(client):
        x, y = parts[client]
        order = torch.randperm(len(y))
        return Dataset((x[order], y[order]), user_id=str(client))

    np.random.seed(0)
    torch.manual_seed(0)
    (module, *_), test = lenet(), read(folder, "test") if job == "demo" else None
    module.loss, module.metrics = lambda x, y: F.cross_entropy(module(x), y), lambda *_: {}
    parts = [partition(job, folder, client) for client in range(CLIENTS[job])]
    sizes = {client: len(y) for client, (_, y) in enumerate(parts)}
    sampler = get_user_sampler("minimize_reuse", list(sizes))
    users = FederatedDataset(
        shuffled, sampler, sizes if job == "demo" else None
    )  # To balance them.
    local = functools.partial(torch.optim.SGD, momentum=MOMENTUM)
    TrainOnly().run(
        NNAlgorithmParams(rounds, rounds, train_cohort_size=COHORT[job], val_cohort_size=None),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(module, local, torch.optim.SGD(module.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LR, local_batch_size=BATCH_SIZE),
        callbacks=[Evaluate()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    name, job, folder, rounds, cores = sys.argv[1:]
    {"flower": flower, "pfl": pfl}[name](job, Path(folder), int(rounds), int(cores))
