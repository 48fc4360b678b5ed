"""The two exchanges in which a server learns what a scenario file would have told it.

First each node describes its data. The server then settles the tasks, and each node describes the
model's tensors. Both requests are `evaluate` messages, which a plain Flower client can survive.
"""

from inspect import isfunction
from typing import Annotated, Any, ClassVar, Literal

from flwr.app import MessageType
from pydantic import BaseModel, Field

from fedcl.client.messages import Count
from fedcl.data import Catalog
from fedcl.data.catalog import Setting
from fedcl.data.orders import MOST_TASKS
from fedcl.methods import BaseStrategy
from fedcl.runtimes.remote.protocol import Header, Name

ALIVE = "alive"
"""The part in which a node sends the connectivity masks of a MADE."""
_SERVER_HOOKS = {
    "prepare", "send", "recipients", "fault", "merge", "contribution", "apply_total",
    "flower_config",
}  # fmt: skip


class NodeQuery(Header):
    """Asks a node to describe its data. The packet's part is the initial `state_dict`."""

    message_type: ClassVar[str] = MessageType.EVALUATE

    run: Name


class TaskSummary(BaseModel, frozen=True):
    """One of a node's tasks."""

    name: Count | Name
    rows: Count
    labels: tuple[Count, ...]
    """Its classes. They are sent only in the settings that mask the other classes."""


class Settings(BaseModel, frozen=True):
    """What must be the same on all nodes."""

    strategy: dict[str, Any]
    learner: Any
    compression: dict[str, Any]
    setting: Setting
    seed: Count
    dtype: Literal["float32", "float64"]
    input_shape: tuple[Count, ...]
    whole_inputs: bool
    outputs: Annotated[int, Field(ge=0, le=1 << 20)]


class NodeSummary(Header):
    """A node's answer to a `NodeQuery`."""

    name: int | Name | None
    """Its `partition-id`, if it has one."""
    settings: Settings
    tasks: Annotated[tuple[TaskSummary, ...], Field(min_length=1, max_length=MOST_TASKS)]
    binary: bool
    """Whether every input is 0 or 1."""
    bounded: bool
    """Whether every input lies between 0 and 1."""
    states: tuple[Count, ...]
    """The jobs of this run whose resulting states it still has."""


class NodeSetup(Header):
    """Tells a node its client number, and the tasks of the whole federation."""

    message_type: ClassVar[str] = MessageType.EVALUATE

    client: Count
    clients: Count
    catalog: Catalog
    order: tuple[Count, ...]


class ModelSummary(Header):
    """The roles of a model's tensors. Its parts are the tensors that methods add, and `ALIVE`."""

    trainable: tuple[str, ...]
    buffers: tuple[str, ...]
    shared: tuple[str, ...]
    kernels: tuple[str, ...] = ()
    canonical: dict[str, str] = Field(default_factory=dict)
    """For each further name of a tied tensor, its first name."""
    settles: dict[str, Count] = Field(default_factory=dict)
    starts: dict[str, Count] = Field(default_factory=dict)
    bounds: dict[str, tuple[Count, ...]] | None = None
    personal: bool = False
    has_global: bool = True
    score: str = "accuracy"


def client_half(strategy: BaseStrategy) -> dict[str, Any]:
    """The class and the options of the code that a strategy runs on clients.

    A server and its clients must agree on these. They may differ in what only the server runs.
    """
    for cls in type(strategy).__mro__:
        if cls.__module__.startswith(("fedcl.flower.strategy", "fedcl.methods")):
            break
        own = {name for name, value in vars(cls).items() if isfunction(value)}
        if {name for name in own if not name.startswith(("_", "model_"))} - _SERVER_HOOKS:
            options = set(getattr(cls, "model_fields", ())) - {"kind"}
            return {"class": cls.__name__} | strategy.model_dump(mode="json", include=options)
    return {"class": "FedAvg"}
