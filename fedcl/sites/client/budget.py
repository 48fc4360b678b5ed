"""A private site's own account. It rests on the site's scenario and folder, not on the server."""

from dataclasses import dataclass
from pathlib import Path

from fedcl.client.messages import Job, Reply
from fedcl.client.state import STORED, ClientState
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.privacy.budget import Budget
from fedcl.privacy.options import Privacy
from fedcl.privacy.spending import RECORD, SiteSpending
from fedcl.scenario import fingerprint
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.client.state_folder import PAID, StateFolder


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
            stored_reply, stored_state = _read(file, resolved)
            # A closed-form head's state only lists the tasks that it has sent, up to this job.
            return Release(stored_reply, state if mechanism.once else stored_state, repeated=True)
        limit = mechanism.options.epsilon or mechanism.planned_epsilon
        budget = Budget(mechanism, self._spending, "", limit)
        bill = budget.bill(job.round, task, [job.client], name)
        if not budget.has_room(bill):
            return None
        # The upload is stored first, so that no crash leaves a payment without it.
        archive.replace((reply, state), file)
        self._spending.append(bill)
        self._paid.add(name)
        self._states.mark_payments(len(self._spending.entries))
        return Release(reply, state, repeated=False)

    def statement(self) -> str:
        """What the site has spent, as a sentence for its operator."""
        privacy = self._privacy
        assert privacy is not None
        epsilon = self._spending.figures(privacy.delta)["epsilon"]
        limit = "" if privacy.epsilon is None else f" of its {privacy.epsilon:g}"
        return f"This site has spent epsilon {epsilon:.3g}{limit}, at delta {privacy.delta:g}."


def _release_name(resolved: ResolvedScenario, states: StateFolder, task: str, job: Job) -> str:
    """A name that is the same whenever the server asks for the same upload."""
    assert resolved.privacy is not None
    if resolved.privacy.once:
        return archive.digest([task, resolved.catalog.outputs])[:32]
    scenario = fingerprint(states.as_begun(resolved.scenario))
    return archive.digest([task, scenario, job.round, job.payload])[:32]


def _read(file: Path, resolved: ResolvedScenario) -> tuple[Reply, ClientState]:
    try:
        reply, state = archive.read(file, (Reply, *STORED), resolved.layout.device)
    except archive.DamagedError as error:
        raise RunError(f"{file} is damaged: {error}") from None
    return reply, state
