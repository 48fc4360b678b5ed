"""The scenario: every choice of a run, typed and with its default."""

from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, PositiveInt, field_validator

from fedcl.core.errors import InputError, suggest
from fedcl.core.options import LocalPath, Options
from fedcl.data import PARTITIONS, SOURCES, TASKS, Partition, Source, Tasks
from fedcl.learners import LEARNERS
from fedcl.methods import Learner, Training
from fedcl.metrics.names import METRICS, Metric, ScoredModel
from fedcl.models import MODELS, Model
from fedcl.network import Compression, Compute, Network
from fedcl.scenario.limits import MOST_CLIENTS
from fedcl.schedule import SCHEDULES, Participation, Schedule
from fedcl.strategies import STRATEGIES, Strategy

LONGEST_CURVE = 1000


def _default(value: Any) -> Any:
    return Field(default=value, validate_default=True)


class Clients(Participation):
    """Who the clients are."""

    count: Annotated[int, Field(gt=0, le=MOST_CLIENTS)] = 10
    """How many clients there are."""
    partition: Annotated[Partition, PARTITIONS] = _default("iid")
    """How each task's rows are divided among the clients that have it."""
    compute: Compute = Compute()
    """How fast clients train, on the simulated clock."""
    state_memory: ByteSize | None = None
    """The RAM that clients' states may take, such as `2 GB`, before the least recently used move
    to disk. By default a quarter of the machine's. It does not change the result."""


class Evaluation(Options):
    """What is scored, and when."""

    every: Literal["task", "round", "end"] | PositiveInt = "task"
    """At each task's end, after each round, after every so many rounds too, or only at the end."""
    split: Literal["test", "validation"] = "test"
    """The rows that are scored."""
    model: ScoredModel | None = None
    """The model behind the headline figures: the server's, each client's own, or its own with the
    latest task's parameters. By default `global`, or `local` where there is no global model."""
    also: tuple[ScoredModel, ...] = ()
    """Further models to score beside it."""
    metrics: tuple[Metric, ...] | Literal["all"] = ()
    """The metrics that cost further training, and are measured only on request: `omega_base`,
    `omega_all`, `intransigence`, `forgetting_ratio`, `learning_curve_area`, `compute_efficiency`
    and `trace_overlap`."""
    curve_batches: Annotated[int, Field(ge=0, le=LONGEST_CURVE)] = 10
    """How many of a task's first batches `learning_curve_area` covers."""

    @field_validator("metrics", mode="before")
    @classmethod
    def _known_metrics(cls, given: Any) -> Any:
        if given == "all":
            return given
        names = given if isinstance(given, list | tuple) else [given]
        for name in names:
            if name not in METRICS:
                raise InputError(f"unknown metric '{name}'. {suggest(str(name), METRICS)}")
        return names

    @property
    def asked(self) -> tuple[Metric, ...]:
        return METRICS if self.metrics == "all" else self.metrics


class Checkpointing(Options):
    """How often the run is saved, so that it can be resumed."""

    every: PositiveInt | Literal["auto", "never"] = "auto"
    """A number of rounds, or `auto` for a timer that keeps saving under 5% of the run's time."""


class Logging(Options):
    """Experiment trackers. They do not change the result."""

    tensorboard: bool = False
    """Whether to write event files to `tensorboard/` in the run folder."""
    mlflow: bool = False
    """Whether to log to `MLFLOW_TRACKING_URI`, or else to `mlflow.db` in the working directory."""
    experiment: str = Field(default="fedcl", min_length=1)
    """The MLflow experiment that the run joins."""


class Scenario(Options):
    """One run. Only `data` has no default."""

    name: str = "scenario"
    """What results call the run. By default the file's name."""
    description: str = ""
    """A line for `fedcl list`."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Every random draw follows from this."""
    method: str | None = None
    """The preset that this scenario was built on."""
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Presets that this scenario refines or defines."""
    tuned: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Written by `fedcl tune`: for each tuned method, the sections that replace the file's when
    `--method` chooses it."""
    untuned: dict[str, Any] = Field(default_factory=dict)
    """Written by `fedcl tune`: the sections that replace the file's when `--method` chooses a
    method that was not tuned."""
    base: LocalPath | None = None
    """The folder in which own modules and relative paths are found. By default the file's."""
    data: Annotated[Source, SOURCES]
    """The examples."""
    tasks: Annotated[Tasks, TASKS] = _default("single")
    """How the examples become each client's sequence of tasks."""
    clients: Clients = _default({})
    model: Annotated[Model, MODELS] = _default("mlp")
    """The network."""
    strategy: Annotated[Strategy, STRATEGIES] = _default("fedavg")
    """What is sent, and how it is merged."""
    learner: Annotated[Learner, LEARNERS] = _default("finetune")
    """How one client avoids forgetting. A list combines several."""
    training: Training = _default({})
    schedule: Annotated[Schedule, SCHEDULES] = _default("sync")
    """Who trains when, and when the server merges."""
    network: Network = _default({})
    """The clients' links. A bare word is a profile."""
    compression: Compression = _default({})
    evaluation: Evaluation = _default({})
    checkpoint: Checkpointing = _default({})
    logging: Logging = _default({})
