"""A round under secure aggregation: replies bring keys, and the updates come as a masked sum."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from fedcl.client.messages import EncodedPayload
from fedcl.core.tensors import all_finite
from fedcl.privacy.secure.messages import DECLINED, Message
from fedcl.privacy.secure.quantization import Contribution, Form, dequantize
from fedcl.privacy.secure.server import Greeting, SecureSum, SumFailed, Take
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.gate import Gate
from fedcl.server.jobs import JobOutcome, PendingJob
from fedcl.server.ledger import Transfer
from fedcl.server.round import Accepted, Round
from fedcl.server.runtime import Runtime
from fedcl.server.state import CoordinatorState


class SecureRound(Round):
    """The clients that answer in time make up the cohort of a secure sum.

    Clients whose strategy gives them different tensors to add are in different sums, since a tensor
    that only one of them had would be its own sum.
    """

    runtime: Runtime

    def __init__(
        self, resolved: ResolvedScenario, state: CoordinatorState, runtime: Runtime,
        note: Callable[[str], None], gate: Gate,
    ) -> None:  # fmt: skip
        super().__init__(resolved, state, runtime, note, gate)
        assert resolved.scenario.secure is not None
        self._settings = resolved.scenario.secure
        self._greetings: dict[int, Greeting] = {}
        self._totals: list[Contribution] = []

    @property
    def loss(self) -> float | None:
        losses, rows = [own.loss for own in self._totals], [own.rows for own in self._totals]
        return float(np.average(losses, weights=rows)) if self.merged else None

    def _take_upload(self, pending: PendingJob, lowest_awaited: float) -> None:
        assert pending.reply is not None
        try:
            message = Message.read(pending.reply.payload)
            if message.part == DECLINED:
                return self._reject(pending, message.reason)
            greeting = self._greetings[pending.client] = Greeting.read(message)
            greeting.form.check(pending.download)
        except ValueError:
            return self._reject(pending, "its keys for the secure sum are malformed")
        return self._accept(pending)

    def _complete_uploads(self) -> None:
        postponed = self.gate.postponed([accepted.pending.client for accepted in self._accepted])
        cohorts: dict[tuple[bytes, Form], dict[int, Accepted]] = defaultdict(dict)
        for accepted in self._accepted:
            client = accepted.pending.client
            if client in postponed:
                self._settle(accepted.pending, "abandoned", accepted.transfers)
            else:
                greeting = self._greetings[client]
                cohorts[greeting.topic, greeting.form][client] = accepted
        summed: list[Accepted] = []
        left = sum(map(len, cohorts.values()))
        for cohort in cohorts.values():
            for group in self._settings.groups(list(cohort)):
                left -= len(group)
                quorum = self.rules.quorum - len(summed) - left
                if self.gate.is_last_sum([*group, *(done.pending.client for done in summed)]):
                    quorum = max(quorum, len(group))
                summed += self._add_up({client: cohort[client] for client in group}, quorum)
        self._accepted = sorted(summed, key=lambda accepted: accepted.pending.client)

    def _add_up(self, cohort: dict[int, Accepted], quorum: int) -> list[Accepted]:
        """Give a cohort's sum to the aggregator, if `quorum` of its clients stay. Settles the jobs
        that are not in it, and returns the others."""
        greetings = {client: self._greetings[client] for client in cohort}
        secure = SecureSum(self._settings, greetings, partial(self._exchange, cohort), quorum)
        try:
            total: Contribution | None = self._total(secure, next(iter(cohort.values())).pending)
        except SumFailed as reason:
            total = None
            self.note(f"A secure sum was given up: {reason}.")
        for client, why in secure.declined.items():
            self.note(f"Client {self.resolved.roster.names[client]} left a secure sum: {why}.")
        # Once a sum is unmasked, its sites will not add the same updates to other sites'.
        if total is None and secure.silent and self.runtime.sites and not self._totals:
            self.runtime.sites.play_again()
        kept = secure.clients if total else []
        for client in sorted(cohort.keys() - kept):
            outcome: JobOutcome = "dropped" if client in secure.silent else "abandoned"
            self._settle(cohort[client].pending, outcome, cohort[client].transfers)
        if total is None:
            return []
        self._totals.append(total)
        self._aggregator.add_mean(total.tensors, total.weight, len(kept))
        return [cohort[c]._replace(reply=replace(cohort[c].reply, loss=total.loss)) for c in kept]

    def _total(self, secure: SecureSum, member: PendingJob) -> Contribution:
        words, shifts = secure.run()
        total = dequantize(words, secure.form, shifts, member.download, self.resolved.layout.device)
        if total.rows <= 0 or not all_finite([total.tensors])[0]:
            raise SumFailed("it has no rows, or holds NaN or inf")
        return total

    def _exchange(
        self, cohort: dict[int, Accepted], requests: Mapping[int, Message], take: Take
    ) -> None:
        """One step of the protocol, with its traffic entered under each client's job."""
        distinct = {id(message): message for message in requests.values()}
        encoded = {key: message.payload() for key, message in distinct.items()}
        payloads = {client: encoded[id(message)] for client, message in requests.items()}
        sent_s, answered = self.queue.now, dict[int, dict[str, int]]()

        def read(client: int, answer: EncodedPayload) -> None:
            if answer:
                take(client, Message.read(answer))
                answered[client] = {part: own.size for part, own in answer.items()}

        for client, (reached_s, due_s) in self.runtime.exchange(payloads, read).items():
            down, up = payloads[client].items(), answered.get(client, {}).items()
            transfers = cohort[client].transfers
            transfers += [Transfer("down", part, own.size, sent_s, reached_s) for part, own in down]
            transfers += [Transfer("up", part, size, reached_s, due_s) for part, size in up]
