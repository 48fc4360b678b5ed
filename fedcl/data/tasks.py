"""Task kinds: how a data set becomes a numbered sequence of tasks."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.randomness import generator
from fedcl.core.registry import Registry
from fedcl.data.catalog import Indices, Setting
from fedcl.data.examples import Examples
from fedcl.data.naming import as_name
from fedcl.data.orders import MOST_TASKS, Order, check_order
from fedcl.data.transforms import Permutations, Rotations, Transform


@dataclass(frozen=True)
class Cut:
    """The rows of one task, of every split."""

    rows: Indices
    classes: tuple[int, ...]
    """Its labels, in the order in which they take outputs."""
    place: int
    """The address of its partition. Tasks over the same rows share one, and so one partition."""
    name: int | str | None = None
    """What records call it, if not its number."""


class Tasks(Component):
    """The tasks, how they are scored, and the order in which clients meet them."""

    disjoint: ClassVar[bool] = False
    """Whether each row is in one task at most, which privacy relies on. It is not inherited."""

    shuffles_pixels: ClassVar[bool] = False

    count: int | None = Field(default=None, ge=1, le=MOST_TASKS)
    """How many tasks there are. Default: as many as the data has."""
    setting: Setting = "class"
    """`task`: each task has its own outputs. `domain`: all share a set. `class`: one per class."""
    order: Order = "shared"
    """`shared`, `per-client` (drawn from the seed), a list of task numbers for all clients, or such
    a list for each. A task that a list names again returns with the same rows."""
    per_client: int | None = Field(default=None, ge=1)
    """How many tasks a client meets, from the start of its order. Default: all."""
    drift: int = Field(default=0, ge=0)
    """For how many rounds a new task is still mixed with the last one, whose share of the rows
    falls evenly. At 0 tasks change at once. It needs the `domain` setting."""

    @model_validator(mode="after")
    def _check_drift(self) -> Self:
        if self.drift and self.setting != "domain":
            raise InputError(
                "inputs drift while the outputs stay the same, so it needs `setting: domain`. To "
                "mix the classes of split tasks, use `blur`.",
                "drift",
            )
        return self

    @field_validator("order", mode="before")
    @classmethod
    def _check_order(cls, given: Any) -> Any:
        check_order(given)
        return given

    def cut(self, examples: Examples, seed: int) -> list[Cut]:
        """The tasks, by number."""
        raise NotImplementedError

    def transform(self, examples: Examples, seed: int) -> Transform | None:
        """What the tasks do to their inputs, if anything."""
        return None

    def lingering_share(self, rounds_done: int) -> float:
        """The share of the last task's rows in the round after so many rounds of the new one."""
        return max(0, self.drift - rounds_done) / (self.drift + 1)

    @property
    def moved_share(self) -> float:
        """The share of each task's training rows that comes in other tasks."""
        return 0.0


class Single(Tasks):
    """One task with all the data: plain federated learning."""

    disjoint: ClassVar[bool] = True

    count: Literal[1] = 1
    """Always 1."""

    @field_validator("count", mode="before")
    @classmethod
    def _check_count(cls, count: Any) -> Any:
        if count != 1:
            raise InputError("'single' is one task. For more, choose a kind such as 'split'.")
        return count

    def cut(self, examples: Examples, seed: int) -> list[Cut]:
        return [_everything(examples)]


class SplitClasses(Tasks):
    """Each task has classes of its own. Earlier tasks take those that do not divide evenly."""

    disjoint: ClassVar[bool] = True

    count: int = Field(default=5, ge=1, le=MOST_TASKS)
    """How many tasks the classes are divided into."""
    shuffle_classes: bool = False
    """Whether the seed decides which classes go together, rather than their numbers."""
    first: int | None = Field(default=None, ge=1)
    """How many classes the first task has. The other tasks share the rest. Many papers begin with
    half of the classes."""
    blur: float = Field(default=0.0, ge=0, lt=1)
    """The share of each class's training rows that comes in the other tasks, spread evenly. 0.1 is
    usual for blurry tasks. Scored rows stay in their class's task."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("first", "blur"):
            if getattr(self, key) and self.count == 1:
                raise InputError("it needs a count of two tasks or more", key)
        if self.blur and self.setting == "task":
            raise InputError(
                "in the 'task' setting a task has no outputs for other tasks' rows. Use the "
                "setting 'class' or 'domain'.",
                "blur",
            )
        return self

    @property
    def moved_share(self) -> float:
        return self.blur

    def cut(self, examples: Examples, seed: int) -> list[Cut]:
        classes = np.arange(len(examples.label_names))
        if not len(classes):
            raise InputError("'split' needs labels, and this data has none", "tasks.kind")
        if self.count > len(classes):
            raise InputError(
                f"{len(classes)} classes cannot be split into {self.count} tasks", "tasks.count"
            )
        if self.first and self.first + self.count - 1 > len(classes):
            raise InputError(
                f"each later task needs one of the {len(classes)} classes, so the first can have "
                f"at most {len(classes) - self.count + 1}",
                "tasks.first",
            )
        if self.shuffle_classes:
            classes = generator(seed, "classes").permutation(classes)
        first = self.first or -(-len(classes) // self.count)
        later = np.array_split(classes[first:], self.count - 1) if self.count > 1 else []
        return [
            Cut(
                np.flatnonzero(np.isin(examples.labels, task_labels)),
                tuple(task_labels.tolist()),
                task,
            )
            for task, task_labels in enumerate([classes[:first], *later])
        ]


class _Views(Tasks):
    """Every task is all the data, seen in another way."""

    count: int = Field(default=5, ge=1, le=MOST_TASKS)
    """How many tasks there are. The first shows the data unchanged."""
    setting: Setting = "domain"
    """`task`: each task has its own outputs. `domain` and `class`: all share one per class."""

    def cut(self, examples: Examples, seed: int) -> list[Cut]:
        return [_everything(examples)] * self.count


class Permuted(_Views):
    """Each task shuffles the pixels in a fixed way of its own."""

    shuffles_pixels = True

    def transform(self, examples: Examples, seed: int) -> Transform:
        return Permutations.draw(examples.input_shape, self.count, seed)


class Rotated(_Views):
    """Each task turns the images further."""

    degrees: float = Field(default=30.0, ge=-360, le=360)
    """The anticlockwise turn from one task to the next. A larger turn makes tasks less alike."""

    def transform(self, examples: Examples, seed: int) -> Transform:
        if len(examples.input_shape) < 2:
            raise InputError("'rotated' needs images, and this data is a table", "tasks.kind")
        angles = [task * self.degrees for task in range(self.count)]
        return Rotations.by(examples.input_shape, angles, nearest=examples.binary)


class _Groups(Tasks):
    """Each group of one of the data's groupings is a task."""

    grouping: ClassVar[str]
    needs: ClassVar[str]

    def cut(self, examples: Examples, seed: int) -> list[Cut]:
        groups = examples.groupings.get(self.grouping)
        if groups is None:
            raise InputError(self.needs, "tasks.kind")
        count = self.count or len(groups.names)
        if count > len(groups.names):
            raise InputError(
                f"the data has {len(groups.names)} such tasks, not {count}", "tasks.count"
            )
        cuts = []
        for task in range(count):
            rows = np.flatnonzero(groups.codes == task)
            classes = np.unique(examples.labels[rows]).tolist() if examples.label_names else []
            cuts.append(Cut(rows, tuple(classes), task))
        return cuts


class Superclass(_Groups):
    """Each superclass is a task, whose classes are to be told apart."""

    disjoint: ClassVar[bool] = True

    grouping = "superclass"
    needs = "'superclass' needs data that has superclasses, such as cifar100"


class Datasets(_Groups):
    """Each of the named data sets is a task."""

    disjoint: ClassVar[bool] = True

    grouping = "dataset"
    needs = "'datasets' needs a collection of data sets, such as {kind: debd, names: [dna, adult]}"


class Column(Tasks):
    """Each value of the `data.task` column is a task, in sorted order. Dates are in time order."""

    disjoint: ClassVar[bool] = True

    setting: Setting = "domain"
    """`task`: each task has its own outputs. `domain`: all share one per class. `class`: the
    same, and only the classes met so far are scored."""

    def cut(self, examples: Examples, seed: int) -> list[Cut]:
        groups = examples.groupings.get("task")
        if groups is None:
            raise InputError("'column' needs data: {kind: files, task: COLUMN}", "tasks.kind")
        count = self.count or len(groups.names)
        if count > len(groups.names):
            raise InputError(f"the data has {len(groups.names)} tasks, not {count}", "tasks.count")
        # A label keeps its output even where a task lacks the labels before it.
        shared = [tuple(range(known)) for known in groups.known]
        classes = shared if self.setting == "domain" else groups.classes
        return [
            Cut(np.flatnonzero(groups.codes == task), classes[task], task, as_name(name))
            for task, name in enumerate(groups.names[:count])
        ]


def _everything(examples: Examples) -> Cut:
    return Cut(np.arange(len(examples)), tuple(range(len(examples.label_names))), place=0)


TASKS = Registry(
    "tasks",
    Tasks,
    {
        "single": Single,
        "split": SplitClasses,
        "permuted": Permuted,
        "rotated": Rotated,
        "superclass": Superclass,
        "datasets": Datasets,
        "column": Column,
    },
)
