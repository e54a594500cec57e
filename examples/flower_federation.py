"""A Flower federation of own_model.py, recorded for `pyfedpriv attack --run`.

    python examples/flower_federation.py RUN MASKS MASKS...

Flower's simulation starts Ray, which listens on every interface: run it on a network that you trust.
"""

import os
import sys
from pathlib import Path

os.environ.update(FLWR_TELEMETRY_ENABLED="0", RAY_USAGE_STATS_ENABLED="0")  # Read when they are imported.

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from own_model import build, read, short_sgd

import pyfedpriv

run, *folders = (Path(argument).absolute() for argument in sys.argv[1:])
client, server = ClientApp(), ServerApp()


@client.train()
def one_round(message: Message, context: Context) -> Message:
    model, number = build(), int(context.node_config["partition-id"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    images, masks = read(folders[number], size=None)
    short_sgd(model, images, masks)
    metrics = MetricRecord({"num-examples": len(images), "partition-id": number})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@server.main()
def federate(grid: Grid, context: Context) -> None:
    model, strategy = build(), FedAvg(fraction_evaluate=0, min_train_nodes=len(folders))
    pyfedpriv.record_flower(strategy, model, run)  # The only line that is ours.
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=5)


if __name__ == "__main__":
    run_simulation(server, client, len(folders), backend_config={"client_resources": {"num_cpus": 1}})
