"""What passes between the coordinator and a client, on any runtime."""

from collections.abc import Sequence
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
    tallied: int = 0
    """The answers on the tasks at positions below this one are counted into a `Tally`."""


@dataclass(frozen=True)
class Score:
    position: int
    model: Scored
    score: float | None
    """None where the client has no rows."""
    examples: int


@dataclass(frozen=True)
class Tally:
    """A classifier's answers, summed over some clients and their tasks. Labels are model outputs.

    The tallies of different clients add up, so a group of clients needs only one.
    """

    model: Scored
    confusion: tuple[tuple[int, int, int], ...]
    """(label, predicted, rows), where a prediction of -1 is no answer."""
    shares: tuple[tuple[int, float], ...]
    """For the global model: each label, and the sum of the `final` scores that the clients would
    get by always answering it."""
    own_baselines: float
    """For clients' own models: the sum of the `final` scores that the clients would get by always
    answering their own majority class."""


@dataclass(frozen=True)
class Grades:
    """What comes of some exams."""

    scores: list[list[Score]]
    """Each exam's scores. There are none from a client that is out of reach."""
    tallies: list[Tally]

    @classmethod
    def join(cls, parts: Sequence["Grades"]) -> "Grades":
        """The grades of all the parts' exams, one part after another."""
        scores = [own for part in parts for own in part.scores]
        return cls(scores, [tally for part in parts for tally in part.tallies])


@dataclass(frozen=True)
class Inspection:
    """Measure the client, whose task at `position` has just ended."""

    client: int
    position: int
    model: Scored | None
    """The model whose features are compared between tasks, if any."""
    weights: Tensors
    """The global model's shared tensors, if it is that one."""


@dataclass(frozen=True)
class Usage:
    """What a client holds and has spent on a task: a row of `resources.csv`."""

    parameters: int
    model_bytes: int
    state_bytes: int
    stored_bytes: int
    data_bytes: int
    operations: int | None
    pass_operations: int | None
    curve: tuple[float, ...]
    trace_overlap: float | None
