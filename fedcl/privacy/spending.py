"""The record of what has been spent. It only grows: no resume or rollback takes a line back."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, PlainSerializer, PositiveFloat, PositiveInt

from fedcl.core.errors import InputError
from fedcl.core.journal import Journal
from fedcl.privacy.accounting import Releases, epsilon_of

RECORD = "privacy.jsonl"
History = tuple[Releases, ...]


class Account(NamedTuple):
    """One task under one scenario, in which each row is with one client."""

    scenario: str
    """Identifies the scenario and its data. An extension changes it, and may deal the rows anew."""
    task: str
    pooled: bool
    """Whether other tasks may hold the same rows, so that the tasks' spending adds up."""
    noise_multiplier: PositiveFloat
    sampling_rate: PositiveFloat


class Entry(BaseModel, frozen=True):
    """One line of the record: the releases that each of some clients makes in one round."""

    account: Annotated[Account, PlainSerializer(Account._asdict)]
    round: int
    clients: tuple[int, ...]
    steps: PositiveInt
    release: str = ""
    """At real sites, names what is released. The same name again stands for the same bytes."""


class Spending:
    """The record in a run folder, or in a site's state folder."""

    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder / RECORD)
        self.entries: list[Entry] = []
        self.most: dict[Account, int] = {}
        """By account, the steps of the client that has taken most."""
        self._steps: dict[Account, Counter[int]] = defaultdict(Counter)
        for number, line in enumerate(self._journal.lines(), 1):
            try:
                self._enter(Entry.model_validate_json(line))
            except ValueError:
                raise InputError(
                    f"{self._journal.path} is damaged at line {number}, so what has been spent is "
                    "not known. Restore it from a backup."
                ) from None

    def most_after(self, entry: Entry) -> dict[Account, int]:
        """What `most` would be with this entry."""
        account = entry.account
        steps = entry.steps + max(self._steps[account][client] for client in self._payers(entry))
        return self.most | {account: max(self.most.get(account, 0), steps)}

    def append(self, entry: Entry) -> None:
        """Add an entry, and wait until the disk has it."""
        self._journal.append(entry.model_dump_json(exclude_defaults=True))
        self._enter(entry)

    def figures(self, delta: float) -> dict[str, Any]:
        """For a summary, what has been spent on the row or client that has had most."""
        history = worst(self.most, delta)
        found = {
            "epsilon": epsilon_of(history, delta),
            "steps": sum(releases.steps for releases in history),
        }
        parts = {"parts": [releases._asdict() for releases in history]} if len(history) > 1 else {}
        return (history[-1]._asdict() if history else {}) | found | parts

    def _payers(self, entry: Entry) -> tuple[int, ...]:
        return entry.clients

    def _enter(self, entry: Entry) -> None:
        self.most = self.most_after(entry)
        self._steps[entry.account].update(dict.fromkeys(self._payers(entry), entry.steps))
        self.entries.append(entry)


class SiteSpending(Spending):
    """A site's own record. Every entry is the site's, whatever number the server gave it then."""

    def _payers(self, entry: Entry) -> tuple[int, ...]:
        return (0,)


def histories(most: Mapping[Account, int]) -> list[History]:
    """The releases that each task's rows have had. Pooled ones count for every task."""
    pooled = Counter[tuple[float, float]]()
    apart: dict[str, Counter[tuple[float, float]]] = defaultdict(Counter)
    for account, steps in most.items():
        counts = pooled if account.pooled else apart[account.task]
        counts[account.noise_multiplier, account.sampling_rate] += steps
    totals = [task_counts + pooled for task_counts in apart.values()] or [pooled]
    return [
        tuple(Releases(*kind, steps) for kind, steps in total.items() if steps) for total in totals
    ]


def worst(most: Mapping[Account, int], delta: float) -> History:
    """The one of the `histories` that spends most."""
    return max(histories(most), key=lambda history: epsilon_of(history, delta))
