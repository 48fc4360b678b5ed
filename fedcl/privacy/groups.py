"""What each group, such as a patient, has spent. One that would pass its budget sits out.

This is an individual privacy filter (Feldman and Zrnic 2021). Whether a group takes part follows
from its own past alone, so no group bears on what becomes of another.
"""

import base64
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from fedcl.core.errors import InputError
from fedcl.core.formatting import count
from fedcl.core.journal import Journal
from fedcl.data import Indices
from fedcl.data.examples import Mask
from fedcl.privacy.accounting import History, combined, rdp_limit, rdp_of
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.options import Lifetime

GROUPS = "groups.jsonl"


class Charge(BaseModel, frozen=True):
    """One line of a ledger: what each of some groups has paid, in advance, for one purpose."""

    id: str
    purpose: str
    cost: History
    groups: str
    """The hashes of their names, as little-endian 64-bit numbers in base64."""

    @classmethod
    def of(cls, purpose: str, cost: History, groups: Indices) -> "Charge":
        """A new charge."""
        hashes = base64.b64encode(groups.astype("<i8").tobytes()).decode()
        return cls(id=secrets.token_hex(8), purpose=purpose, cost=cost, groups=hashes)

    @property
    def hashes(self) -> Indices:
        """The groups, as numbers."""
        return np.frombuffer(base64.b64decode(self.groups, validate=True), "<i8")


class Ledger:
    """The releases that each group has had. Without a `file` it is kept in memory alone."""

    def __init__(self, allows: Callable[[History], bool], file: Path | None = None) -> None:
        self._allows = allows
        self._journal = Journal(file) if file else None
        self.charges: dict[str, Charge] = {}
        self._groups = np.empty(0, np.int64)
        self._places = np.empty(0, np.int64)
        """For each of the sorted `_groups`, the place of its history in `_histories`."""
        self._histories: list[History] = [()]
        for number, line in enumerate(self._journal.lines() if self._journal else (), 1):
            try:
                self._enter(Charge.model_validate_json(line))
            except ValueError:
                raise InputError(
                    f"{file} is damaged at line {number}, so what each group has spent is not "
                    "known. Restore it from a backup."
                ) from None

    def paid_for(self, purpose: str, cost: History) -> list[Indices]:
        """The groups of each such charge."""
        alike = (c for c in self.charges.values() if (c.purpose, c.cost) == (purpose, cost))
        return [charge.hashes for charge in alike]

    def can_pay(self, groups: Indices, cost: History) -> Mask:
        """Which of these groups have room for the cost."""
        pasts, of_group = np.unique(self._places_of(groups), return_inverse=True)
        has_room = [self._allows(combined(self._histories[past], cost)) for past in pasts]
        return np.array(has_room, np.bool_)[of_group]

    def append(self, charge: Charge) -> None:
        """Add a charge, and wait until the disk has it."""
        if self._journal:
            self._journal.append(charge.model_dump_json())
        self._enter(charge)

    def _places_of(self, groups: Indices) -> Indices:
        places = np.zeros(len(groups), np.int64)
        known = np.isin(groups, self._groups)
        places[known] = self._places[np.searchsorted(self._groups, groups[known])]
        return places

    def _enter(self, charge: Charge) -> None:
        groups = charge.hashes
        pasts, of_group = np.unique(self._places_of(groups), return_inverse=True)
        after = [combined(self._histories[past], charge.cost) for past in pasts]
        self._histories = list(dict.fromkeys([*self._histories, *after]))
        places = np.array(list(map(self._histories.index, after)), np.int64)[of_group]
        self._groups, firsts = np.unique(np.append(groups, self._groups), return_index=True)
        self._places = np.append(places, self._places)[firsts]
        self.charges[charge.id] = charge


class Admissions:
    """Lets one client's groups into a release as far as their budgets go, and charges them.

    A real site gives its state `folder`. It then also keeps to its `privacy.lifetime`.
    """

    def __init__(
        self,
        mechanism: Mechanism,
        folder: Path | None = None,
        note: Callable[[str], None] | None = None,
    ) -> None:
        self._note = note
        self._mechanism = mechanism
        self._ledger = Ledger(mechanism.allows, folder and folder / GROUPS)
        self._lifetime = mechanism.options.lifetime if folder else None
        if self._lifetime:
            _check_lifetime(self._lifetime, mechanism)

    @property
    def purposes(self) -> set[str]:
        """All that has been charged for."""
        return {charge.purpose for charge in self._ledger.charges.values()}

    def to_train(self, task: str, groups: Indices) -> Mask:
        """For each of some rows' `groups`, whether it may be trained on in all rounds of a task."""
        return self._admit(training_on(task), self._mechanism.training_cost(task), groups)

    def to_score(self, task: str, groups: Indices) -> Mask:
        """Likewise for the task's noisy score."""
        return self._admit(f"scores on {task}", self._mechanism.score_cost(), groups)

    def _admit(self, purpose: str, cost: History, groups: Indices) -> Mask:
        paid = self._ledger.paid_for(purpose, cost)
        due = np.setdiff1d(groups, np.concatenate([groups[:0], *paid]))
        due = due[self._ledger.can_pay(due, cost)]
        if len(due) or not paid:
            with self._ledgers() as ledgers:
                for ledger in ledgers:
                    due = due[ledger.can_pay(due, cost)]
                if len(due) or not paid:
                    charge = Charge.of(purpose, cost, due)
                    for ledger in ledgers:
                        ledger.append(charge)
        if self._note and not paid and (left_out := len(np.setdiff1d(groups, due))):
            self._note(f"The budget of {count(left_out, 'group')} has no room for {purpose}.")
        return np.isin(groups, np.concatenate([due, *paid]))

    @contextmanager
    def _ledgers(self) -> Iterator[Sequence[Ledger]]:
        """The one for life comes first, so that no crash leaves it short. Other runs share it."""
        lifetime = self._lifetime
        if lifetime is None:
            yield [self._ledger]
            return
        with FileLock(f"{lifetime.ledger}.lock"):
            for_life = Ledger(lambda history: _is_within(lifetime, history), lifetime.ledger)
            for charge in self._ledger.charges.values():
                if charge.id not in for_life.charges:  # as when a cap is set after a run began
                    for_life.append(charge)
            yield [for_life, self._ledger]


def training_on(task: str) -> str:
    """The purpose of a charge for the rounds of a task."""
    return f"training on {task}"


def _is_within(lifetime: Lifetime, history: History) -> bool:
    """Later runs are chosen in the light of earlier ones. RDP at one fixed order allows that."""
    order, most = rdp_limit(lifetime.epsilon, lifetime.delta)
    return bool(rdp_of(history)[order] <= most)


def _check_lifetime(lifetime: Lifetime, mechanism: Mechanism) -> None:
    if not lifetime.ledger.parent.is_dir() or lifetime.ledger.is_dir():
        cause = f"{lifetime.ledger} must be a file in a folder that exists"
        raise InputError(cause, "privacy.lifetime.ledger")
    if not all(_is_within(lifetime, mechanism.training_cost(t)) for t in mechanism.task_steps):
        raise InputError(
            "one task of this run would pass it, so every group would sit out. Raise it, or ask "
            "for a run with a lower privacy.epsilon.",
            "privacy.lifetime.epsilon",
        )
