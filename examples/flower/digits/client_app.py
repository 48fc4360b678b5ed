"""In place of a ClientApp with its own training loop."""

from digits.task import load_tasks, make_model
from fedcl.flower import client_app
from fedcl.strategies import FedWeIT

app = client_app(
    FedWeIT(),
    model=make_model,
    tasks=load_tasks,
    training={"optimizer": "adam", "lr": 0.01, "epochs": 2},
    setting="task",
)
