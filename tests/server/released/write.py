"""Wrote the folders beside it: each is a run of four rounds, stopped after the second.

It was run in a checkout of fedet's first release, as `python PATH/write.py`. `NAME.npz` is the
model that the same release gave after all four.
"""

from pathlib import Path

import numpy as np
from flwr.app import Context, RecordDict
from flwr.serverapp import NeighboringRelation, PrivacyConfig, RdpAccountant, SamplingMethod
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAdam, FedAvg

import fedet
from fedet.simulation.grid import LocalGrid
from tests import fleet

HERE = Path(__file__).parent
PARTS = fleet.partitions(10, 19, 36, 12)


def simulated(**options):
    options |= {"personal": "head.*", "compression": "topk:0.2", "workers": 0, "progress": False}
    return fedet.simulate(
        HERE / "model.pte", PARTS, client_tests=PARTS, config=fleet.IN_ORDER, **options
    )


def served(strategy, **options):
    def client_fn(context):
        data = PARTS[context.node_config["partition-id"]]
        return fedet.ExecuTorchClient(HERE / "model.pte", data, data)

    server = fedet.server_app(
        HERE / "model.pte", strategy=strategy, config=fleet.IN_ORDER, test=PARTS[0], **options
    )
    grid = LocalGrid.serving(fedet.client_app(client_fn), len(PARTS))
    server(grid, Context(1, 0, {}, RecordDict(), {}))
    return server.result


def flowers_accountant():
    relation, sampling = NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
    accountant = RdpAccountant(PrivacyConfig(1e-5, 4, relation, sampling))
    return DifferentialPrivacyServerSideFixedClipping(
        FedAvg(0.5), 1.0, 0.1, 2, accountant=accountant
    )


RUNS = {
    "personal": simulated,
    "adam": lambda **options: served(FedAdam(), **options),
    "private": lambda **options: served(
        fedet.central_dp(clients=4, noise_multiplier=1.0, clipping_norm=0.1), **options
    ),
    "sampled": lambda **options: served(
        fedet.central_dp(clients=4, clients_per_round=2, noise_multiplier=1.0, clipping_norm=0.1),
        **options,
    ),
    "accountant": lambda **options: served(flowers_accountant(), **options),
}

if __name__ == "__main__":
    fleet.program().save(HERE / "model.pte")
    for name, run in RUNS.items():
        run(rounds=2, run_dir=HERE / name)
        if name in ("personal", "adam"):
            np.savez(HERE / f"{name}.npz", **run(rounds=4).state_dict)
