"""What passes between the coordinator and a client, on any runtime."""

from dataclasses import dataclass
from typing import Literal

from fedcl.core.tensors import Tensors
from fedcl.network import Encoded

Parcel = dict[str, Encoded]
"""A payload as it travels."""
Scored = Literal["global", "local", "latest"]


@dataclass(frozen=True)
class Job:
    """Train for one round."""

    serial: int
    """Unique in the run."""
    client: int
    round: int
    repeat: int
    """How many jobs this client was sent before in this round."""
    position: int
    closes: bool
    """Whether this is the client's last round on its task."""
    parcel: Parcel


@dataclass(frozen=True)
class Reply:
    parcel: Parcel
    examples: int
    """The rows that it trained on: its weight in an average. 0 if it took no step."""
    trained: int
    """The examples that its steps went through."""
    loss: float
    skipped: int
    """Rows left out because BatchNorm cannot train on one alone."""


@dataclass(frozen=True)
class Exam:
    """Score the tasks at positions below `upto`, of which `begun` have been begun."""

    client: int
    begun: int
    upto: int
    models: tuple[Scored, ...]
    weights: Tensors
    """The global model's shared tensors, if it is to be scored."""
    met: tuple[int, ...]
    """The tasks that the global model has been trained on."""


@dataclass(frozen=True)
class Score:
    position: int
    model: Scored
    score: float | None
    """None where the client has no rows."""
    examples: int
