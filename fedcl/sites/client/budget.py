"""A private site's own account. It rests on the site's scenario and folder, not on the server."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedcl.client.messages import Job, Reply
from fedcl.client.state import STORED, ClientState
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.privacy.budget import Budget
from fedcl.privacy.groups import GROUPS, Admissions, training_on
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.options import Privacy
from fedcl.privacy.spending import RECORD, Entry, SiteSpending
from fedcl.scenario import fingerprint
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.client.state_folder import PAID, StateFolder

Score = tuple[float | None, int]
"""A noisy score, and the noisy number of the rows or groups behind it."""


@dataclass(frozen=True)
class Release:
    """An upload that has been paid for, and the state in which it leaves the client."""

    reply: Reply
    state: ClientState
    repeated: bool
    """Whether it was paid for earlier."""


class SiteBudget:
    """Pays for each upload before it is sent, and keeps it in the state folder.

    A job that comes again, after a crash or a failed secure sum, gets the stored upload. The same
    bytes tell nothing new, so they are free.
    """

    def __init__(self, states: StateFolder, privacy: Privacy | None) -> None:
        """Raises InputError unless the folder's ledger covers all that the site has released."""
        self._states = states
        self._privacy = privacy
        self._spending = SiteSpending(states.path)
        self._paid = {entry.release for entry in self._spending.entries}
        payments = len(self._spending.entries)
        if privacy is None and (payments or states.payments):
            raise InputError(
                f"{states.path} is the state folder of a private run, and this scenario has no "
                "privacy. Give each run a state folder of its own."
            )
        if privacy and (payments < states.payments or (states.serials() and not payments)):
            raise InputError(
                f"{states.path / RECORD} is missing, or is older than the states beside it, so "
                "this site does not know what it has spent. Restore the latest copy of that file."
            )

    def release(
        self, resolved: ResolvedScenario, job: Job, reply: Reply, state: ClientState
    ) -> Release | None:
        """What may be sent for a job that has led to this `reply` and `state`. None if the job
        would pass the budget."""
        mechanism = resolved.privacy
        assert mechanism is not None
        # The job may name an earlier task than the one that the client has trained on.
        task = mechanism.task(job.client, state.position)
        name = _release_name(resolved, self._states, task, job)
        file = self._states.path / PAID / f"{name}.safetensors"
        if name in self._paid and file.exists():
            stored_reply, stored_state = _read(file, resolved.layout.device)
            # A closed-form head's state only lists the tasks that it has sent, up to this job.
            return Release(stored_reply, state if mechanism.once else stored_state, repeated=True)
        budget = Budget(mechanism, self._spending, "", is_limited=True)
        bill = budget.bill(job.round, task, [job.client], name)
        if not budget.has_room(bill):
            return None
        # The upload is stored first, so that no crash leaves a payment without it.
        archive.replace((reply, state), file)
        self._pay(bill)
        return Release(reply, state, repeated=False)

    def score(
        self, mechanism: Mechanism, task: str, model: str, draw: Callable[[], Score]
    ) -> Score | None:
        """The noisy score on a task of the model with this digest. `draw` is called once for each
        task that the site has trained on, and any other model then gets None."""
        name = f"score-{archive.digest([task])[:32]}"
        file = self._states.path / PAID / f"{name}.safetensors"
        if name in self._paid:
            stored: Any = _read(file, torch.device("cpu")) if file.exists() else {"model": None}
            return (stored["score"], stored["units"]) if stored["model"] == model else None
        if not mechanism.score_noise or task not in self._spending.tasks():
            return None
        budget = Budget(mechanism, self._spending, "", is_limited=True)
        bill = budget.bill_for_scores(task).model_copy(update={"release": name})
        if not budget.has_room(bill):
            return None
        score, units = draw()
        archive.replace({"model": model, "score": score, "units": units}, file)
        self._pay(bill)
        return score, units

    def admissions(self, mechanism: Mechanism, note: Callable[[str], None]) -> Admissions:
        """What each group has spent. Raises InputError if that record lacks a task."""
        admissions = Admissions(mechanism, self._states.path, note)
        if not admissions.purposes.issuperset(map(training_on, self._spending.tasks())):
            raise InputError(
                f"{self._states.path / GROUPS} is missing, or is older than {RECORD}, so this site "
                "does not know what each group has spent. Restore the latest copy of that file."
            )
        return admissions

    def statement(self) -> str:
        """What the site has spent, as a sentence for its operator."""
        privacy = self._privacy
        assert privacy is not None
        epsilon = self._spending.figures(privacy.delta)["epsilon"]
        limit = "" if privacy.epsilon is None else f" of its {privacy.epsilon:g}"
        return f"This site has spent epsilon {epsilon:.3g}{limit}, at delta {privacy.delta:g}."

    def _pay(self, bill: Entry) -> None:
        self._spending.append(bill)
        self._paid.add(bill.release)
        self._states.mark_payments(len(self._spending.entries))


def _release_name(resolved: ResolvedScenario, states: StateFolder, task: str, job: Job) -> str:
    """A name that is the same whenever the server asks for the same upload."""
    assert resolved.privacy is not None
    if resolved.privacy.once:
        return archive.digest([task, resolved.catalog.outputs])[:32]
    scenario = fingerprint(states.as_begun(resolved.scenario))
    return archive.digest([task, scenario, job.round, job.payload])[:32]


def _read(file: Path, device: torch.device) -> Any:
    try:
        return archive.read(file, (Reply, *STORED), device)
    except archive.DamagedError as error:
        raise RunError(f"{file} is damaged: {error}") from None
