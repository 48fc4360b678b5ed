"""What passes between the coordinator and a client, on any runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fedcl.core.archive import stored_as
from fedcl.core.tensors import Tensors
from fedcl.network import Encoded

EncodedPayload = dict[str, Encoded]
"""A payload as it travels."""
ScoredModel = Literal["global", "local", "latest"]


@stored_as("Job", payload="parcel")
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
    payload: EncodedPayload


@stored_as("Reply", payload="parcel")
@dataclass(frozen=True)
class Reply:
    payload: EncodedPayload
    examples: int
    """The rows that it trained on: its weight in an average. 0 if it took no step."""
    trained: int
    """The examples that its steps went through."""
    loss: float
    skipped: int
    """Rows left out because BatchNorm cannot train on one alone."""


@dataclass(frozen=True)
class EvalRequest:
    """Score the tasks at positions below `upto`, of which `begun` have been begun."""

    client: int
    begun: int
    upto: int
    models: tuple[ScoredModel, ...]
    weights: Tensors
    """The global model's shared tensors, if it is to be scored."""
    met: tuple[int, ...]
    """The tasks that the global model has been trained on."""
    tallied: int = 0
    """The answers on the tasks at positions below this one are counted into a `ConfusionCounts`."""


@dataclass(frozen=True)
class TaskScore:
    position: int
    model: ScoredModel
    score: float | None
    """None where the client has no rows."""
    examples: int


@dataclass(frozen=True)
class ConfusionCounts:
    """A classifier's answers, summed over some clients and their tasks. Labels are model outputs.

    The tallies of different clients add up, so a group of clients needs only one.
    """

    model: ScoredModel
    confusion: tuple[tuple[int, int, int], ...]
    """(label, predicted, rows), where a prediction of -1 is no answer."""
    shares: tuple[tuple[int, float], ...]
    """For the global model: each label, and the sum of the `final` scores that the clients would
    get by always answering it."""
    own_baselines: float
    """For clients' own models: the sum of the `final` scores that the clients would get by always
    answering their own majority class."""


@dataclass(frozen=True)
class EvalResults:
    """What comes of some exams."""

    scores: list[list[TaskScore]]
    """Each exam's scores. There are none from a client that is out of reach."""
    tallies: list[ConfusionCounts]

    @classmethod
    def join(cls, parts: Sequence["Grades"]) -> "EvalResults":
        """The grades of all the parts' exams, one part after another."""
        scores = [own for part in parts for own in part.scores]
        return cls(scores, [tally for part in parts for tally in part.tallies])


@dataclass(frozen=True)
class ResourceRequest:
    """Measure the client, whose task at `position` has just ended."""

    client: int
    position: int
    model: ScoredModel | None
    """The model whose features are compared between tasks, if any."""
    weights: Tensors
    """The global model's shared tensors, if it is that one."""


@dataclass(frozen=True)
class ResourceUsage:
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
