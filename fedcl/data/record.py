"""The content of `data.json`. It stays a plain dict, because it is stored and sent as one."""

from typing import Any, Literal, NotRequired, TypedDict

Setting = Literal["task", "domain", "class"]
TargetKind = Literal["numbers", "labels", "survival", "masks", "tensor"]


def flag_count(kind: TargetKind, targets: int) -> int:
    """How many of so many targets, from the first on, hold 0 or 1: all labels, or the event."""
    return {"labels": targets, "survival": 1}.get(kind, 0)


class TargetsRecord(TypedDict):
    """What is to be predicted in place of one label, and the constants that standardise it."""

    names: list[str]
    mean: list[float]
    std: list[float]
    forecast: bool
    kind: NotRequired[TargetKind]
    """Left out for numbers."""
    shape: NotRequired[list[int]]
    """That of one row's target, where it is an array and is not standardised."""
    whole: NotRequired[bool]
    """Whether such an array holds whole numbers."""


class ScalingRecord(TypedDict):
    """How stored values become model inputs."""

    binarize: NotRequired[bool]
    divisor: int
    mean: list[float] | None
    std: list[float] | None
    fill: NotRequired[list[float]]


class EncodedRecord(TypedDict):
    """The rows as they were before an encoder turned them into features."""

    shape: list[int]
    divisor: int


class TaskRecord(TypedDict):
    """One task, and the model outputs that it uses."""

    name: int | str
    outputs: list[int]
    labels: NotRequired[list[str]]
    """What shared outputs stand for in this task, if their names do not say so."""


class FirstSizes(TypedDict):
    """How many input columns and outputs a model has in its first task."""

    inputs: int
    outputs: int


class ModelRecord(TypedDict):
    """All that it takes to rebuild the model and to name its answers, without the data."""

    input_shape: list[int]
    setting: Setting
    tasks: list[TaskRecord]
    output_names: list[str]
    binary: bool
    first: NotRequired[FirstSizes]
    """Where later tasks add inputs or outputs. Their weights begin at 0."""


class DataRecord(TypedDict):
    """What a run's data is, and how it was read."""

    targets: NotRequired[TargetsRecord]
    fingerprint: str
    labels: list[str]
    columns: list[str]
    scaling: ScalingRecord
    files: dict[str, str]
    """The hash of each file, by its name."""
    agreement: NotRequired[dict[str, Any]]
    """For a user's own files, the record of their `Agreement`."""
    encoded: NotRequired[EncodedRecord]
    model: NotRequired[ModelRecord]
    """A Flower app's server has none, because the nodes build the model."""
