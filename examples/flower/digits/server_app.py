"""Flower's usual ServerApp, with FedWeIT where it had `flwr.serverapp.strategy.FedAvg`."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from digits.task import make_model
from fedcl.strategies import FedWeIT

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    length = int(context.run_config["rounds-per-task"])
    strategy = FedWeIT(min_available_nodes=int(context.run_config["nodes"]))
    result = strategy.start(
        grid,
        ArrayRecord(make_model().state_dict()),
        num_rounds=2 * length,
        train_config=ConfigRecord({"rounds-per-task": length}),
    )
    scores = result.evaluate_metrics_clientapp[2 * length]
    print(f"accuracy {scores['accuracy']:.3f}, forgetting {scores['forgetting']:.3f}", flush=True)
