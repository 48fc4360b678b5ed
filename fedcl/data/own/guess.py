"""What a file's columns are for, as far as that is clear from their names and values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.encoder.words import count_words
from fedcl.data.naming import column_key
from fedcl.data.own import guess_answers, layout, numbers, times
from fedcl.data.own.answers import read_flags, with_one_hot_as_classes
from fedcl.data.own.formats import file_stem, read_path, table_files
from fedcl.data.own.groups import distinct_values
from fedcl.data.own.guess_answers import MASKS
from fedcl.data.own.guess_encoder import choose_encoder
from fedcl.data.own.leaks import is_id
from fedcl.data.own.options import FILE, FileOptions
from fedcl.data.own.tables import Table, as_text
from fedcl.data.own.terms import LEAST_ROWS, MOST_CATEGORIES
from fedcl.data.own.times import Times

Ask = Callable[[str, str, Sequence[str]], str]
"""Given a key, a question and the candidates, it returns the user's choice or raises."""

_ANSWERS = ("label", "y", "target", "class", "outcome", "diagnosis", "fault", "condition", "status")
_ANSWER_WORDS = {*_ANSWERS, "failure", "defect", "churn", "disease", "fraud", "intent"} - {"y"}
_NAMES = {
    "client": (
        "client",
        "site",
        "hospital",
        "clinic",
        "centre",
        "center",
        "plant",
        "factory",
        "station",
        "branch",
        "store",
        "location",
        "device",
        "user",
        "subject",
        "writer",
    ),
    "group": ("group", "patient", "recording", "execution", "session", "trial", "participant"),
    "task": ("task", "period", "phase"),
}
_BARE_PERIODS = ("month", "week", "quarter", "year")
_CLOCKS = ("time", "timestamp", "ms", "milliseconds", "seconds", "elapsed")
_NAME_ENDINGS = ("id", "name", "code", "no", "nr", "number")
_LEAST_TEXTS = 30
_ROWS_TO_A_WINDOW = 20
_MONTHLY_ROWS = 24
"""With no more rows in a client's year, a month has too few to hold one out."""
_MOST_CLASSES = 200
_MOST_CODES = 20


class Guesses(NamedTuple):
    """The keys of `data` that the user left open and the file settles."""

    keys: dict[str, Any]
    columns: list[str]
    remarks: dict[str, str]
    """By key, what the user should know of a choice that was not made."""


def guess_keys(options: FileOptions, ask: Ask) -> Guesses:
    """Look at the file, and give its columns the roles that `options` leaves open."""
    wanted = [*options.roles().values(), *options.answers, *_spellings(_ANSWERS), *MASKS]
    wanted += [name for names in _NAMES.values() for name in _spellings(names)]
    wanted += [*guess_answers.EVENTS, *guess_answers.DURATIONS]
    pictures = options.path.is_dir() and not table_files(options.path)
    masks = guess_answers.masks_in_folder(options) if pictures else None
    # Any level of folders will do to read them, and the levels are then known.
    probe = {"label": masks or "folder1", "image_size": (1, 1)} if pictures else {}
    content = read_path(options.path, options.model_copy(update=probe), wanted)
    guess = _Guess(with_one_hot_as_classes(content.table), options, ask)
    if pictures:
        guess.choose("label", [masks] if masks else reversed(guess.free))
        guess.choose("client", guess.free)
        guess.choose("task", guess.free)
    else:
        guess.holders()
        guess.other_answers()
        guess.times()
        guess.answer(tabular=content.array is None)
        guess.client_by_layout()
        guess.text()
        guess.forecast()
    if (pictures and not (masks or options.binarize)) or guess.has("text"):
        guess.encoder()
    return Guesses(guess.keys, list(content.table.columns), guess.remarks)


class _Guess:
    """Gives a table's columns their roles, one after another."""

    def __init__(self, table: Table, options: FileOptions, ask: Ask) -> None:
        self.table = table
        self.options = options
        self.ask = ask
        self.keys: dict[str, Any] = {}
        self.remarks: dict[str, str] = {}

    @property
    def free(self) -> list[str]:
        """The columns that have no role yet."""
        given = self.options.model_dump(
            include={*_NAMES, "label", "target", "event", "duration", "time", "text", "ignore"}
        )
        names: list[str] = []
        for key, value in (given | self.keys).items():
            if value and key != "period":
                names += [value] if isinstance(value, str) else value
        taken = set(map(self.table.find, names))
        return [name for name in self.table.columns if name not in taken]

    def has(self, key: str) -> bool:
        """Whether the user or an earlier guess has settled this key."""
        return bool(key in self.keys or getattr(self.options, key))

    def choose(self, key: str, names: Any) -> None:
        """Give the role to the first of these columns that is free, unless it is settled."""
        if not self.has(key) and (name := next((n for n in names if n in self.free), None)):
            self.keys[key] = name

    def holders(self) -> None:
        """Find the client, the group and a task that is named as one."""
        for role, names in _NAMES.items():
            self.choose(role, (name for name in self._named(names) if self._distinct(name) > 1))
        qualified = (name for name in self.free if _last_word(name) in _NAMES["client"])
        self.choose("client", filter(self._could_be_client, qualified))

    def other_answers(self) -> None:
        """Find masks, an event with its duration, or several labels, by their names."""
        if any(map(self.has, ("label", "target", "event"))):
            return
        arrays = filter(self.table.holds_arrays, self._named((*MASKS, "label", "y")))
        self.choose("label", arrays)
        if not (self.has("label") or self._named(("label", "y", "target", "class"))):
            self.keys |= guess_answers.from_columns(self.free, self._is_flag, self._is_duration)

    def times(self) -> None:
        """Find the time. Outside a time series it also cuts the tasks, unless they are named."""
        table = self.table
        cuts = not self.has("task") and not self.options.length
        dated = [name for name in self.free if times.holds_dates(table, name)]
        parts = [table.find(part) for part in times.PARTS]
        known = [name for name in parts[: [*parts, None].index(None)] if name in self.free]
        if self.has("time") or (self.options.task and not dated):
            return
        if dated:
            usual = [name for name in dated if column_key(name) in ("date", "datetime", *_CLOCKS)]
            question = "Which column says when a row was recorded?"
            names = usual or dated
            name = names[0] if len(names) == 1 else self.ask("time", question, names)
            clock = [n for n in self._named(("time", "hour")) if n != name and n not in dated]
            whole = ":" in "".join(as_text(table.columns[name][:20]).to_pylist())
            self.keys["time"] = [name, *(clock[:1] if not whole else ())]
            if (
                cuts
                and len(times.days_of(times.read_times(table, [name], self.options)[0]).names) > 1
            ):
                self.keys["task"] = name
            if len(self.keys["time"]) == 1 and self.keys.get("task") == name:
                del self.keys["time"]
        elif len(known) > 1:
            self.keys["time"] = known
            if cuts and not self.options.period:
                monthly = len(known) > 2 or table.rows > _MONTHLY_ROWS * self._series_years(known)
                few_years = self._distinct(str(known[0])) <= 10
                self.keys["period"] = "month" if monthly and few_years else "year"
        else:
            if cuts:
                bare = self._named(_BARE_PERIODS)
                self.choose("task", (name for name in bare if self._distinct(name) > 1))
            group = self._column("group")
            repeats = group is not None and self._distinct(group) < table.rows
            self.choose("time", (name for name in self._named(_CLOCKS) if repeats or not cuts))

    def answer(self, tabular: bool) -> None:
        """Find what is predicted, and whether it is a label or a number."""
        if any(map(self.has, ("label", "target", "event"))):
            return
        free = [name for name in self.free if self._distinct(name) > 1]
        named = self._named(_ANSWERS)[:1]
        named = named or [n for n in free if _ANSWER_WORDS.intersection(column_key(n).split())]
        free = [name for name in free if not is_id(name)]
        most = min(_MOST_CLASSES, self.table.rows // 2)
        classes = [n for n in free if self._distinct(n) <= most and not self._is_measurement(n)]
        if not named and (not tabular or (len(free) > 2 and all(map(self._is_binary, free)))):
            return  # A density model needs none.
        headless = next(iter(self.table.columns)) == "column1"
        if not named and classes[-1:] == free[-1:] and (len(classes) == 1 or headless):
            named = classes[-1:]
        question = "Which column is to be predicted?"
        name = named[0] if len(named) == 1 else self.ask("label", question, named or free)
        self.keys["target" if self._is_measurement(name) else "label"] = name

    def client_by_layout(self) -> None:
        """Without a name to go by, take the files or the column that tells series apart."""
        stems = [file_stem(file) for file in table_files(self.options.path)]
        if layout.are_periods(stems):
            is_timed = any(map(self.has, ("task", "period", "time", "length")))
            if not is_timed and layout.sort_in_time(stems):
                self.keys["task"] = FILE
        elif len(stems) > 1 and not self.has("client"):
            self.keys["client"] = FILE
        if self.has("client"):
            return
        candidates = sorted(filter(self._could_be_client, self.free), key=self._distinct)
        if (when := self._times()) is not None and not self.has("group"):
            keys = (name for name in candidates if layout.tells_apart(self._codes(name), when))
            self.choose("client", keys)
        blocks = [name for name in candidates if layout.in_blocks(self._codes(name))]
        if blocks and not self.has("client"):
            self.remarks["client"] = (
                f"none. The rows come in blocks of {blocks[0]!r:.40}. If those are your sites, "
                "name the column with --client."
            )

    def text(self) -> None:
        """Find the columns of sentences: those that are too varied to be categories."""
        free = [name for name in self.free if not is_id(name)]
        listed = self.options.features
        if listed is not None:
            free = [name for name in free if name in map(self.table.find, listed)]
        free = [name for name in free if name not in map(self.table.find, self.options.categorical)]
        most = _LEAST_TEXTS
        if len(free) > 1:
            most = min(MOST_CATEGORIES, max(most, self.table.rows // 10))
        wordy = [name for name in free if self._words(name) >= 3 and self._distinct(name) > most]
        if wordy and not (self.has("text") or self.options.public or self.options.length):
            self.keys["text"] = wordy if len(wordy) > 1 else wordy[0]

    def forecast(self) -> None:
        """A number with a time and no other column can only be learned from its own past."""
        if not self.has("target") or self.has("length") or self.has("text"):
            return
        if any(not is_id(name) for name in self.free) or (when := self._times()) is None:
            return
        self.remarks["window"] = "no other column is an input, so this is a forecast from the past."
        if self.keys.get("task") and not self.options.period:
            self.keys.setdefault("time", [self.keys["task"]])
            del self.keys["task"]
        self.keys.pop("period", None)
        moments = np.unique(when)
        cycle = 24 if len(moments) > 1 and np.nanmedian(np.diff(moments)) < times.DAY_S / 2 else 7
        self.keys["window"] = int(np.clip(len(moments) // _ROWS_TO_A_WINDOW, 1, cycle))
        self.keys["horizon"] = 1

    def encoder(self) -> None:
        """Start text or images from a pretrained encoder, unless the user has said otherwise."""
        given = self.options.model_fields_set
        if self.has("text"):
            is_open = not (self.options.encoder and self.options.encoder.model_fields_set)
        else:
            is_open = given.isdisjoint({"encoder", "standardize", "public"})
        if is_open:
            encoder, remark = choose_encoder(for_text=self.has("text"))
            if encoder:
                self.keys["encoder"] = encoder
            if remark:
                self.remarks["encoder"] = remark

    def _column(self, key: str) -> str | None:
        name = self.keys.get(key) or getattr(self.options, key)
        return self.table.find(name) if name else None

    def _times(self) -> Times | None:
        names = self.keys.get("time") or self.options.time
        task = self._column("task")
        if not names and task and times.holds_dates(self.table, task):
            names = [task]
        if not names:
            return None
        columns = [self.table.need(name, "data.time") for name in names]
        return times.read_times(self.table, columns, self.options)[0]

    def _series_years(self, parts: list[Any]) -> int:
        client = self._column("client")
        return self._distinct(parts[0]) * (self._distinct(client) if client else 1)

    def _codes(self, name: str) -> Indices:
        return distinct_values(self.table.columns[name], self.options).codes

    def _could_be_client(self, name: str) -> bool:
        """Whether the column holds a few names or whole numbers, each in many rows."""
        if not 1 < self._distinct(name) <= min(MOST_CATEGORIES, self.table.rows // LEAST_ROWS):
            return False
        values = self._numbers(name)
        return values is None or bool((values == np.round(values)).all())

    def _named(self, names: Sequence[str]) -> list[str]:
        return [name for name in map(self.table.find, _spellings(names)) if name in self.free]

    def _distinct(self, name: str) -> int:
        column = self.table.columns[name]
        is_flat = not (pa.types.is_nested(column.type) or self.table.holds_arrays(name))
        return len(column.unique()) if is_flat else 0

    def _words(self, name: str) -> float:
        column = self.table.columns[name][:200]
        if "string" not in str(column.type) or times.holds_dates(self.table, name):
            return 0
        texts = [text for text in as_text(column).to_pylist() if text.strip()]
        # An address on the web or a code has many parts, but no spaces between them.
        words = [count_words(text) if " " in text or not text.isascii() else 1 for text in texts]
        return float(np.mean(words or [0]))

    def _numbers(self, name: str) -> np.ndarray | None:
        """The column's distinct numbers, or None if it holds anything else."""
        column = self.table.columns[name]
        if not self._distinct(name) or "binary" in str(column.type):
            return None
        table = replace(self.table, columns={name: pa.chunked_array([as_text(column).unique()])})
        try:
            found = numbers.recognise(table, name, self.options.missing_values or (), sure=False)
            if found is None:
                return None
            values = numbers.evaluate(table, name, found, found.mark or ".", ())
        except InputError:
            return None
        return np.unique(values[~np.isnan(values)])

    def _is_binary(self, name: str) -> bool:
        return (values := self._numbers(name)) is not None and bool(np.isin(values, (0, 1)).all())

    def _is_flag(self, name: str) -> bool:
        is_few = 1 < self._distinct(name) <= _MOST_CODES
        return is_few and not read_flags(self.table, name, self.options)[1].any()

    def _is_duration(self, name: str) -> bool:
        values = self._numbers(name)
        return values is not None and len(values) > _MOST_CODES

    def _is_measurement(self, name: str) -> bool:
        """Whole numbers are classes if they are few, or are named as classes."""
        if (values := self._numbers(name)) is None:
            return False
        if (values != np.round(values)).any():
            return len(values) > 5
        named = {"label", "class"}.intersection(column_key(name).split())
        counted = len(values) and values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
        return len(values) > _MOST_CODES and not (
            named and (counted or len(values) <= _MOST_CLASSES)
        )


def _last_word(name: str) -> str:
    """What a column's name is about: `location` for `dataset_location` or `DatasetLocationID`."""
    words = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).split()
    return next((word for word in reversed(words) if word not in _NAME_ENDINGS), "")


def _spellings(names: Sequence[str]) -> list[str]:
    return [column_key(f"{name} {end}") for name in names for end in ("", "id", "name")]
