"""The keys of `data: {kind: files}`."""

import codecs
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import LocalPath
from fedcl.data.encoder import Encoder
from fedcl.data.naming import column_key
from fedcl.data.own.public import Public
from fedcl.data.record import TargetKind
from fedcl.data.sources.base import EncoderOption, Source

Period = Literal["day", "week", "month", "quarter", "season", "year"]
Role = Literal["label", "client", "task", "group"]
ROLES: tuple[Role, ...] = ("label", "client", "task", "group")
LABELS = ("label", "y")
"""What the label is taken to be called, where the scenario does not say."""
FILE = "file"
"""As `client`, `task` or `group`, the name of the file that a row came from."""

# YAML reads the name of a column such as 2024 as a number.
Text = Annotated[
    str,
    BeforeValidator(
        lambda v: str(v) if type(v) in (int, float) else v, json_schema_input_type=str | float
    ),
]
Texts = Annotated[
    tuple[Text, ...], BeforeValidator(lambda v: (v,) if type(v) in (str, int, float) else v)
]
Side = Annotated[int, Field(ge=1, le=8192)]


def is_reference(path: Path) -> bool:
    """Whether a path is no file, but a `module:name` in the folder where that is looked for."""
    return not os.path.lexists(path) and re.fullmatch(r"[\w.-]+:\w+", path.name) is not None


class FileOptions(Source):
    """Which files to read, what their columns mean, and how they are spelled."""

    path: LocalPath
    """A table, a folder or a glob of tables, an `.npz`, a folder of images, or a `module:name` that
    returns a data set."""
    test_path: LocalPath | None = None
    """The test rows, in the same form. By default they are cut off by `test_fraction`."""
    test_fraction: float = Field(default=0.2, gt=0, lt=1)
    """The share of each client's rows in each task that is cut off, if there is no `test_path`."""
    standardize: bool = True
    """Whether each number column or channel gets mean 0 and variance 1 on the first task's training
    rows. Turn it off for token numbers. It is off for images that go through an `encoder`."""
    label: Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """What to predict: a column of classes, a list of columns that each hold 0 or 1, or the array
    or the folder that holds a mask for each image. By default the one called `label` or `y`."""
    target: Texts | None = None
    """The number to predict, or a list of several. Set it in place of `label` for regression."""
    event: Text | None = None
    """For survival, the column that says whether a row's event was seen (1) or not (0). Set it with
    `duration`, in place of `label`."""
    duration: Text | None = None
    """For survival, the column with the time until the event, or until the row was last seen."""
    ignored_class: int | Literal["auto", "none"] = "auto"
    """The value of a mask's pixels that are neither learned nor scored, as negative ones never are.
    By default it is 255, where the other classes are numbered 1, 2 and so on."""
    client: Text | None = None
    """The column that names each row's client, or `file` for the name of its file. It makes
    `column` the default partition."""
    task: Text | None = None
    """The column that names or dates each row's task. It makes `column` the default task kind."""
    period: Period | Literal["none"] | None = None
    """How long a task lasts, if `task` holds dates. By default a day, up to 31 days; otherwise a
    month, up to 120 months; otherwise a year; and the next of these if clients have fewer than
    three rows in each. `none` takes the values as plain names. Without a `task` column, it cuts
    `time` into tasks."""
    time: Texts | None = None
    """The column that says when a row was recorded, or its parts, such as `[year, month, day]`. By
    default `task` if that holds dates, or else the table's only column of dates."""
    group: Text | None = None
    """The column that names a row's patient, recording or the like. A group's rows stay on one side
    of the split, and windows stay within it."""
    split: Literal["time", "group", "random"] | None = None
    """Which rows are held out: the latest, whole groups at random, or rows at random. By default
    the first of these that the data allows, and rows that come in runs count as having a time.
    `random` flatters if neighbouring rows are alike."""
    window: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Makes an input of this many consecutive rows, of the shape (columns, window). Raise it to let
    the model look further back."""
    horizon: Annotated[int, Field(ge=0, le=100_000)] = 0
    """How many rows after an input's last row its target or label lies. Above 0 this is a forecast,
    and the target's own past is an input."""
    text: Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """A column of free text, or a list of several that are read as one. The features that `encoder`
    gives it are inputs."""
    encoder: EncoderOption | None = None
    """A frozen, pretrained model that turns `text`, or else each image, into features. A bare word
    is its `weights`. For text it is by default a small English sentence encoder."""
    features: Texts | None = None
    """The input columns, in this order. By default all others, in the order of their names, except
    row numbers, ids, times, and recodings of the label or target."""
    rename: dict[Text, Text] = Field(default_factory=dict)
    """This party's names for the scenario's columns, such as `{"*_MW": load}`. In a name, `*`
    stands for any text and `?` for one character. A file that lacks the name is read as it is."""
    ignore: Texts = ()
    """Columns that are not inputs. List those that a prediction could not rely on, such as ids."""
    categorical: Texts = ()
    """Columns whose values are categories. List those that look like numbers, such as postcodes. At
    a real site, no other column of text is used, because its values would be disclosed."""
    missing: Literal["fill", "drop", "refuse"] = "fill"
    """`fill`: a missing number is its column's training mean, and a row without its label, client
    or task is refused. `drop`: rows that lack anything are left out. `refuse`: they are refused."""
    missing_values: Texts | None = None
    """What marks a missing value in any column, such as `[-999]`. An empty cell always does, and
    so do NA, NaN and the like among numbers. Until it is set, a number such as -999 is refused."""
    scale: Literal["check", "accept"] = "check"
    """Whether a site, or a run's new rows, are refused if a column lies far outside the agreed
    scale. Accept that only if no unit is wrong."""
    header: bool | None = None
    """Whether a table's first row names its columns. Without one they are `column1`, `column2` and
    so on. Set it where the rows do not show which."""
    match_case: bool | None = None
    """Whether `Pump` and `pump` are two values. By default a column that has both is refused."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default the file's numbers must show it."""
    date_format: str | None = None
    """How dates are written, such as `"%d/%m/%Y"`. By default the file's dates must show it."""
    separator: str | None = Field(default=None, pattern=r"^([\t -!#-~]|spaces)$")
    """What separates the cells of a text file. Set it if that is not a comma, semicolon, tab, bar
    or `spaces`, which stands for runs of them."""
    encoding: str | None = None
    """The encoding of a text file, such as `cp1251`. Set it if that is not UTF-8, UTF-16 or
    Windows-1252."""
    sheet: Text | None = None
    """The sheet of a workbook. By default the only one that has the named columns."""
    image_size: tuple[Side, Side] | None = None
    """The height and width to which images are resized, or one number for both. By default the
    most common size."""
    public: Public | None = None
    """The labels, columns and tasks, declared in advance. Real sites need this under `privacy`,
    because they then say nothing of their rows."""

    @model_validator(mode="before")
    @classmethod
    def _take_path_from_kind(cls, given: Any) -> Any:
        if isinstance(given, dict) and ":" in str(given.get("kind")):
            return {"path": given["kind"]} | given
        return given

    @model_validator(mode="before")
    @classmethod
    def _fit_encoder(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("text") is not None:
            given = given | {"encoder": given.get("encoder") or {}}
            encoder = given["encoder"]
            tokens = isinstance(encoder, dict | Encoder) and dict(encoder).get("tokens")
            return {"standardize": False} | given if tokens else given
        return given if given.get("encoder") is None else {"standardize": False} | given

    @field_validator("image_size", mode="before")
    @classmethod
    def _allow_one_side(cls, given: Any) -> Any:
        return (given, given) if isinstance(given, int) else given

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except (LookupError, ValueError):
            raise InputError(f"unknown encoding '{name}'. An example is cp1251.") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        mistakes: dict[str, tuple[object, str]] = {
            "target": (self.target and self.label, "give a label or a target, not both"),
            "event": (
                (self.event or self.duration) and (self.label or self.target),
                "give a label, a target, or an event with its duration, and only one of these",
            ),
            "duration": (
                bool(self.event) != bool(self.duration) or (self.event and self.horizon),
                "survival needs both data.event and data.duration, and no data.horizon",
            ),
            "label": (
                len(set(map(column_key, self.answers))) < len(self.answers),
                "a column is named twice among those to predict",
            ),
            "split": (self.split == "group" and not self.group, "it needs data.group"),
            "window": (
                self.length and self.split == "random" and not self.group,
                "overlapping windows cannot be split at random. Split by time or by group.",
            ),
            "standardize": (
                self.has_tokens and (self.standardize or self.binarize or self.length),
                "tokens are neither standardised, binarised nor cut into windows",
            ),
            "binarize": (self.binarize and self.length, "it does not apply to windows"),
        }
        if public := self.public:
            ranges = set(map(column_key, public.ranges))
            mistakes |= {
                "public.labels": (
                    bool(public.labels) == bool(self.answers) and not self._may_lack_labels,
                    "list the classes of a label or of masks, and none for any other target",
                ),
                "public.tasks": (
                    bool(public.tasks or public.calendar) != bool(self.task),
                    "list the tasks or give a calendar if data.task names a column, and else not",
                ),
                "public.calendar": (
                    public.calendar and (public.tasks or self.period in (None, "none")),
                    "it needs data.period, and takes the place of data.public.tasks",
                ),
                "public.ranges": (
                    {column_key(name) for name in self.answers if name not in self.flags} - ranges,
                    "each target or duration needs a range",
                ),
                "public.masks": (
                    public.masks and not (public.shape and isinstance(self.label, str)),
                    "it needs data.public.shape, and the masks' name under data.label",
                ),
                "public": (
                    self.text and not self.has_tokens,
                    "it can declare a column of text only for the model 'transformers'",
                ),
            }
            if not (public.shape or public.ranges or public.categories or self.text):
                cause = "declare the input columns, here or under categories"
                raise InputError(cause, "public.ranges")
        for key, (made, cause) in mistakes.items():
            if made:
                raise InputError(cause, key)
        return self

    def __hash__(self) -> int:
        return hash(self.path)  # pydantic's own hash would fail on the mappings.

    @property
    def length(self) -> int | None:
        """The rows in a window. None unless the rows are read as time series."""
        return self.window or (1 if self.horizon else None)

    @property
    def flags(self) -> tuple[str, ...]:
        """The columns to predict that hold 0 or 1: several labels, or the event."""
        return (self.event,) if self.event else self.label if isinstance(self.label, tuple) else ()

    @property
    def answers(self) -> tuple[str, ...]:
        """The columns to predict, unless that is a single label."""
        return self.target or (*self.flags, *filter(None, [self.duration]))

    @property
    def answers_key(self) -> str:
        """The scenario's key that names the `answers`."""
        return "data.event" if self.event else "data.target" if self.target else "data.label"

    @property
    def target_kind(self) -> TargetKind:
        """What the `answers` are, as far as the scenario says. A file's arrays may say more."""
        if self.public and self.public.masks:
            return "masks"
        return "survival" if self.event else "labels" if self.flags else "numbers"

    @property
    def _may_lack_labels(self) -> bool:
        """A language model's text is its own answer."""
        return self.has_tokens and not (self.label or self.answers)

    @property
    def one_label(self) -> str | None:
        """The `label`, unless it is a list."""
        return self.label if isinstance(self.label, str) else None

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The columns of free text."""
        return (self.text,) if isinstance(self.text, str) else self.text or ()

    @property
    def has_tokens(self) -> bool:
        """Whether the inputs are the token numbers of the text, and nothing else."""
        return bool(self.text and self.encoder and self.encoder.tokens)

    def is_text_feature(self, name: str) -> bool:
        """Whether an input is one of those that the encoder gives the text."""
        return any(name.startswith(f"{column}[") for column in self.text_columns[:1])

    @property
    def encodes_rows(self) -> bool:
        return super().encodes_rows and self.text is None

    @property
    def has_validation(self) -> bool:
        return super().has_validation or self.path.is_dir() or is_reference(self.path)

    def scenario_name(self, column: str) -> str:
        """What `rename` makes of a column's name. A whole name wins over a pattern."""
        if not self.rename:
            return column
        key = column_key(column)
        for given in sorted(self.rename, key=lambda given: column_key(given) != key):
            pattern = re.escape(column_key(given)).replace(r"\*", ".*").replace(r"\?", ".")
            if key and re.fullmatch(pattern, key):
                return self.rename[given]
        return column

    def roles(self) -> dict[Role, str]:
        """The names of the label, client, task and group columns, as far as they are set."""
        return {role: name for role in ROLES if isinstance(name := getattr(self, role), str)}
