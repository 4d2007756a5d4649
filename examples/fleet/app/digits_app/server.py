"""The ServerApp: FedAvg over the nodes that are online, with a checkpoint after each round."""

from flwr.serverapp import ServerApp

import fedet
from digits_app import PERSONAL

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    server = fedet.server_app(
        config["program"],
        rounds=config["rounds"],
        config={key: config[key] for key in ("local-epochs", "lr", "momentum")},
        personal=PERSONAL,
        evaluate_clients=True,
        min_clients=config["min-nodes"],
        run_dir=config["run-dir"],
        resume=config["resume"],
    )
    server(grid, context)
