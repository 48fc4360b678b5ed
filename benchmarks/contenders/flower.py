"""Stock Flower on its Ray engine: one actor per core, each with the data in memory."""

import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS, Problem, Workload
from fedcl.core.offline import confine_ray
from fedcl.data.store import data_folder

# isort: split
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client_app = ClientApp()
cached_problem = cache(Problem)


@client_app.train()
def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    problem = cached_problem(WORKLOADS[config["workload"]], config["device"])
    problem.model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = problem.train(context.node_config["partition-id"], config["server-round"])
    metrics = MetricRecord({"num-examples": rows})
    content = RecordDict({"arrays": ArrayRecord(problem.model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def run(work: Workload, rounds: int, device: str, tick: Callable[[], None]) -> float:
    problem = Problem(work, "cpu")
    server_app = ServerApp()
    name = next(name for name, known in WORKLOADS.items() if known is work)

    @server_app.main()
    def serve(grid: Grid, context: Context) -> None:
        share = work.per_round / work.clients
        result = FedAvg(share, 0.0, work.per_round, min_available_nodes=work.clients).start(
            grid,
            ArrayRecord(problem.model.state_dict()),
            rounds,
            train_config=ConfigRecord({"workload": name, "device": device}),
            evaluate_fn=lambda *_: tick(),
        )
        problem.model.load_state_dict(result.arrays.to_torch_state_dict())

    actors = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as home:
        os.environ["FEDCL_DATA"] = str(data_folder("mnist").parent)  # found before HOME moves
        os.environ.update(confine_ray(Path(home)), PYTHONPATH=str(Path(__file__).parents[2]))
        from flwr.simulation import run_simulation

        resources = {"num_cpus": 1, "num_gpus": 1 / actors if device == "cuda" else 0}
        ray = {"address": "local", "num_cpus": actors, "include_dashboard": False}
        backend = {"client_resources": resources, "init_args": ray}
        run_simulation(server_app, client_app, work.clients, backend_config=backend)
    return problem.accuracy()
