"""The ServerApp: FedAvg over the nodes that are online, with a checkpoint after each round."""

import dataclasses
import json
from pathlib import Path

from flwr.serverapp import ServerApp

import fedet
from digits_app import PERSONAL

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    folder = Path(config["run-dir"])

    def keep(record):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "rounds.jsonl").open("a") as file:
            print(json.dumps(dataclasses.asdict(record)), file=file)

    server = fedet.server_app(
        config["program"],
        rounds=config["rounds"],
        config={key: config[key] for key in ("local-epochs", "lr", "momentum")},
        personal=PERSONAL,
        evaluate_clients=True,
        min_clients=config["min-nodes"],
        run_dir=folder,
        resume=config["resume"],
        on_round=keep,
    )
    server(grid, context)
