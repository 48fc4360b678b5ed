"""The server's account of a private run. It pays for each round first, and for none twice."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcl.core import archive
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.privacy.budget import Budget
from fedcl.privacy.mechanism import ALL_TASKS
from fedcl.privacy.protection import Payments
from fedcl.privacy.spending import Account, Entry, Spending
from fedcl.scenario.dump import fingerprints
from fedcl.scenario.resolved import ResolvedScenario

LAST_MERGE = "last-merge.safetensors"


class RunBudget(Payments):
    """The budget of the private run in a folder.

    A round that is played again is free if it releases the same bytes. In a simulation it does,
    since the noise follows from the seed. Real sites send their stored upload again if they are
    sent the same model. A server that adds the noise itself stores its last noisy merge.
    """

    def __init__(
        self, resolved: ResolvedScenario, folder: Path, note: Callable[[str], None]
    ) -> None:
        assert resolved.privacy is not None
        self._note = note
        self._mechanism = resolved.privacy
        self._device = resolved.layout.device
        self._last_merge = folder / LAST_MERGE
        self._spending = Spending(folder)
        scenario = _account_name(resolved, self._spending)
        is_limited = self._mechanism.options.epsilon is not None
        self._budget = Budget(self._mechanism, self._spending, scenario, is_limited)
        self._paid: defaultdict[tuple[Account, int, str], list[Entry]] = defaultdict(list)
        for entry in self._spending.entries:
            self._paid[_release_of(entry)].append(entry)
        self._model = ""
        self._fresh_starts: Mapping[int, int] = {}

    def open_round(self, weights: Tensors, fresh_starts: Mapping[int, int]) -> None:
        """With real sites, take note of what decides whether they have a round's uploads stored:
        the model that it starts from, and how often each client has lost its state folder."""
        self._model = "" if self._mechanism.once else archive.digest(weights)[:16]
        self._fresh_starts = fresh_starts

    def pay_for_uploads(self, round: int, task: str, clients: Sequence[int]) -> list[int]:
        by_release = defaultdict(list)
        for client in clients:
            by_release[self._upload_name(client)].append(client)
        covered = []
        for release, group in by_release.items():
            bill = self._budget.bill(round, task, group, release)
            paid = {client for entry in self._paid[_release_of(bill)] for client in entry.clients}
            due = tuple(client for client in group if client not in paid)
            if not due or self._pay(bill.model_copy(update={"clients": due})):
                covered += group
            else:
                covered += paid.intersection(group)
        return covered

    def pay_for_merge(self, round: int) -> bool:
        # All clients pay alike, so one stands for them.
        bill = self._budget.bill(round, ALL_TASKS, [0], self._model)
        repeatable = self._paid[_release_of(bill)]
        if self._mechanism.real:
            repeatable = self._spending.entries[-1:]
        return bill in repeatable or self._pay(bill)

    def pay_for_scores(self) -> None:
        if not self._mechanism.score_noise:
            return
        for task in sorted(self._spending.tasks() - self._spending.tasks(for_scores=True)):
            if self._budget.has_room(bill := self._budget.bill_for_scores(task)):
                self._spending.append(bill)

    def merge_once(self, merge: Callable[[], Tensors]) -> Tensors:
        if not self._mechanism.real:
            return merge()
        payment = len(self._spending.entries)
        if self._last_merge.exists():
            try:
                stored = archive.read(self._last_merge, (), self._device)
            except archive.DamagedError as error:
                raise RunError(f"{self._last_merge} is damaged: {error}") from None
            if stored["payment"] == payment:
                return dict(stored["weights"])
        weights = merge()
        archive.replace({"payment": payment, "weights": weights}, self._last_merge)
        return weights

    def check_room(self, clocks: Indices) -> None:
        """Raise InputError unless the budget covers the rounds after these clients' clocks."""
        mechanism = self._mechanism
        repeated = {
            entry.account
            for entry in self._spending.entries
            if not mechanism.real or (mechanism.clips == "example" and entry.release)
        }
        self._budget.check_room(mechanism.steps_left(clocks), repeated)

    def summary(self) -> dict[str, Any]:
        """The `privacy` of `summary.json`."""
        return self._budget.summary()

    def _upload_name(self, client: int) -> str:
        if not self._mechanism.real:
            return ""
        return f"{self._model}/{self._fresh_starts.get(client, 0)}"

    def _pay(self, bill: Entry) -> bool:
        if not self._budget.has_room(bill):
            rows = "" if self._mechanism.pooled else f" of task {bill.account.task}"
            self._note(f"The privacy budget{rows} is spent, so its remaining rounds train nothing.")
            return False
        self._spending.append(bill)
        self._paid[_release_of(bill)].append(bill)
        return True


def open_budget(
    resolved: ResolvedScenario, folder: Path, note: Callable[[str], None]
) -> RunBudget | None:
    """The budget of the run in this folder, if it is private."""
    return RunBudget(resolved, folder, note) if resolved.privacy else None


def _account_name(resolved: ResolvedScenario, spending: Spending) -> str:
    """Identifies the scenario and its data, by the name that the ledger has for them if any."""
    data = resolved.catalog.record["fingerprint"]
    inputs = (fingerprint + data for fingerprint in fingerprints(resolved.filled))
    names = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in inputs]
    charged = {account.scenario for account in spending.most}
    return next((name for name in names if name in charged), names[0])


def _release_of(entry: Entry) -> tuple[Account, int, str]:
    return entry.account, entry.round, entry.release
