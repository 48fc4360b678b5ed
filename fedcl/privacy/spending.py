"""The record of what has been spent. It only grows: no resume or rollback takes a line back."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, PlainSerializer, PositiveFloat, PositiveInt

from fedcl.core.errors import InputError
from fedcl.core.journal import Journal
from fedcl.privacy.accounting import History, Releases, combined, epsilon_of
from fedcl.privacy.options import Accountant

RECORD = "privacy.jsonl"


class Account(NamedTuple):
    """One task under one scenario, in which each row is with one client."""

    scenario: str
    """Identifies the scenario and its data. An extension changes it, and may deal the rows anew."""
    task: str
    pooled: bool
    """Whether other tasks may hold the same rows, so that the tasks' spending adds up."""
    noise_multiplier: PositiveFloat
    sampling_rate: PositiveFloat
    accountant: Accountant = "rdp"
    sums_noise: float = 0.0
    """If not 0, each step also counts as a release of all rows with this noise multiplier."""
    for_scores: bool = False
    """Whether it pays for noisy scores, and not for training."""
    cap: tuple[float, int] | None = None
    """Where groups sit out once their budget is spent, the most epsilon and the planned steps."""

    @property
    def noise_and_rate(self) -> tuple[float, float]:
        """What tells its steps apart from other releases."""
        return self.noise_multiplier, self.sampling_rate

    def history(self, steps: int) -> History:
        """The releases of so many steps."""
        sums = (Releases(self.sums_noise, 1.0, steps),) if self.sums_noise else ()
        return Releases(*self.noise_and_rate, steps), *sums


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
        """For a summary, what has been spent on the row, group or client that has had most."""
        history, epsilon = worst(self.most, delta)
        training = {account.noise_and_rate for account in self.most if not account.for_scores}
        parts = [releases for releases in history if releases[:2] in training]
        found: dict[str, Any] = parts[-1]._asdict() if parts else {}
        found |= {"epsilon": epsilon, "steps": sum(releases.steps for releases in parts)}
        if len(parts) > 1:
            found["parts"] = [releases._asdict() for releases in parts]
        if beside := [releases._asdict() for releases in history if releases not in parts]:
            found["beside"] = beside
        caps = [account.cap for account in self.most if account.cap]
        if caps and epsilon > max(caps)[0]:
            found["epsilon"], found["steps"] = max(caps)
        return found

    def tasks(self, for_scores: bool = False) -> set[str]:
        """The tasks whose training, or whose scores, have been paid for."""
        return {account.task for account in self.most if account.for_scores == for_scores}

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
    pooled: list[History] = []
    apart: dict[str, list[History]] = defaultdict(list)
    for account, steps in most.items():
        (pooled if account.pooled else apart[account.task]).append(account.history(steps))
    return [combined(*of_task, *pooled) for of_task in apart.values()] or [combined(*pooled)]


def worst(most: Mapping[Account, int], delta: float) -> tuple[History, float]:
    """The one of the `histories` that spends most, and its epsilon."""
    by: Accountant = "prv" if all(account.accountant == "prv" for account in most) else "rdp"
    spent = {history: epsilon_of(history, delta, by) for history in histories(most)}
    return max(spent.items(), key=lambda pair: pair[1])
