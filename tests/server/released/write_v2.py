"""Wrote the folders in `v2`: each is a run of four rounds, stopped after the second.

It was run on the commit cef31e8, as `python PATH/write_v2.py`. `NAME.npz` is the model that the
same commit gave after all four. `v2/device` is the folder of a device that took part in a run.
"""

import numpy as np
from flwr.app import Context, RecordDict

import fedet
from fedet.algorithms import Ditto, Scaffold
from fedet.simulation.grid import LocalGrid
from tests import fleet
from tests.server.released.write import HERE, PARTS, RUNS, served, simulated

V2 = HERE / "v2"
RUNS_V2 = {
    "scaffold": lambda **options: simulated(algorithm=Scaffold(), keep_best="loss", **options),
    "adaptive": lambda **options: served(
        fedet.central_dp(
            clients=4,
            sample_rate=0.9,
            noise_multiplier=1.0,
            clipping_norm=0.1,
            target_clipped_quantile=0.5,
        ),
        **options,
    ),
    "accountant": RUNS["accountant"],
}


def on_a_device():
    def client_fn(_):
        device = fedet.Device(V2 / "device")
        return fedet.ExecuTorchClient(None, PARTS[0], PARTS[0], personal="head.*", device=device)

    options = {"personal": "head.*", "algorithm": Ditto(), "config": fleet.IN_ORDER}
    server = fedet.server_app(HERE / "model.pte", rounds=2, evaluate_clients=True, **options)
    server(LocalGrid.serving(fedet.client_app(client_fn), 1), Context(1, 0, {}, RecordDict(), {}))
    np.savez(V2 / "device.npz", **fedet.Device(V2 / "device").latest_model().state_dict())


if __name__ == "__main__":
    for name, run in RUNS_V2.items():
        run(rounds=2, run_dir=V2 / name)
    np.savez(V2 / "scaffold.npz", **RUNS_V2["scaffold"](rounds=4).state_dict)
    on_a_device()
