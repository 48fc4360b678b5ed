"""What a file's columns are for, as far as that is clear from their names and values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedcl.core.errors import InputError
from fedcl.data.naming import column_key
from fedcl.data.own import numbers, times
from fedcl.data.own.formats import read_path, table_files
from fedcl.data.own.leaks import is_id
from fedcl.data.own.options import FILE, FileOptions
from fedcl.data.own.tables import Table, as_text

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
_MOST_CLASSES = 200
_MOST_CODES = 20


def guess_keys(options: FileOptions, ask: Ask) -> tuple[dict[str, Any], list[str]]:
    """The keys of `data` that `options` leaves open and the file settles, and its columns."""
    wanted = [*options.roles().values(), *(options.target or ()), *_spellings(_ANSWERS)]
    wanted += [name for names in _NAMES.values() for name in _spellings(names)]
    pictures = options.path.is_dir() and not table_files(options.path)
    # Any level of folders will do to read them, and the levels are then known.
    probe = {"label": "folder1", "image_size": (1, 1)} if pictures else {}
    content = read_path(options.path, options.model_copy(update=probe), wanted)
    guess = _Guess(content.table, options, ask)
    if pictures:
        guess.choose("label", reversed(guess.free))
        guess.choose("client", guess.free)
        guess.choose("task", guess.free)
    else:
        guess.holders()
        guess.times()
        guess.answer(tabular=content.array is None)
        guess.text()
    return guess.keys, list(content.table.columns)


class _Guess:
    """Gives a table's columns their roles, one after another."""

    def __init__(self, table: Table, options: FileOptions, ask: Ask) -> None:
        self.table = table
        self.options = options
        self.ask = ask
        self.keys: dict[str, Any] = {}

    @property
    def free(self) -> list[str]:
        """The columns that have no role yet."""
        given = self.options.model_dump(
            include={*_NAMES, "label", "target", "time", "text", "ignore"}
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
        if not self.has("client") and len(table_files(self.options.path)) > 1:
            self.keys["client"] = FILE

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
                self.keys["period"] = "month" if self._distinct(str(known[0])) <= 10 else "year"
        else:
            if cuts:
                bare = self._named(_BARE_PERIODS)
                self.choose("task", (name for name in bare if self._distinct(name) > 1))
            self.choose("time", (n for n in self._named(_CLOCKS) if self.has("group") or not cuts))

    def answer(self, tabular: bool) -> None:
        """Find what is predicted, and whether it is a label or a number."""
        if self.has("label") or self.has("target"):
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

    def text(self) -> None:
        """Find a column of sentences, if there is nothing else to learn from."""
        free = [name for name in self.free if not is_id(name)]
        wordy = [name for name in free if self._words(name) >= 3 and self._distinct(name) > 30]
        if len(wordy) == 1 and not any(self._numbers(name) is not None for name in free):
            self.choose("text", wordy)

    def _named(self, names: Sequence[str]) -> list[str]:
        return [name for name in map(self.table.find, _spellings(names)) if name in self.free]

    def _distinct(self, name: str) -> int:
        column = self.table.columns[name]
        return 0 if pa.types.is_nested(column.type) else len(column.unique())

    def _words(self, name: str) -> float:
        column = self.table.columns[name][:200]
        if "string" not in str(column.type):
            return 0
        return float(np.mean([len(text.split()) for text in as_text(column).to_pylist()]))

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


def _spellings(names: Sequence[str]) -> list[str]:
    return [column_key(f"{name} {end}") for name in names for end in ("", "id", "name")]
