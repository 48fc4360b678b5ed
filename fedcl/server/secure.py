"""Collects a round's uploads by secure sums: replies bring keys, and the updates come masked."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from fedcl.client.messages import EncodedPayload
from fedcl.core.tensors import all_finite
from fedcl.privacy.secure.messages import DECLINED, Message
from fedcl.privacy.secure.quantization import Contribution, Form, dequantize
from fedcl.privacy.secure.server import Greeting, SecureSum, SumFailed, Take
from fedcl.server.collection import Accepted, Collected, Collector, Intake, mean_loss
from fedcl.server.jobs import JobOutcome, PendingJob
from fedcl.server.ledger import Transfer

Cohort = dict[int, Accepted]


class SecureSums(Collector):
    """The clients that answer in time make up the cohort of a secure sum.

    Clients whose strategy gives them different tensors to add are in different sums, since a tensor
    that only one of them had would be its own sum.
    """

    def __init__(self, intake: Intake) -> None:
        assert intake.resolved.scenario.secure is not None
        self._intake = intake
        self._settings = intake.resolved.scenario.secure
        self._greetings: dict[int, Greeting] = {}
        self._totals: list[Contribution] = []
        self._left_out: list[tuple[Accepted, JobOutcome]] = []

    def take(self, arrived: Sequence[PendingJob], wanted: int, lowest_awaited: float) -> str | None:
        pending = arrived[0]
        assert pending.reply is not None
        try:
            message = Message.read(pending.reply.payload)
            if message.part == DECLINED:
                return message.reason
            greeting = Greeting.read(message)
            greeting.form.check(pending.download)
        except ValueError:
            return "its keys for the secure sum are malformed"
        self._greetings[pending.client] = greeting
        return None

    def finish(self, accepted: list[Accepted]) -> Collected:
        plan = self._intake.plan
        cohorts = self._cohorts(accepted)
        summed: list[Accepted] = []
        left = sum(map(len, cohorts))
        for cohort in cohorts:
            for group in self._settings.groups(list(cohort)):
                left -= len(group)
                quorum = plan.rules.quorum - len(summed) - left
                if plan.is_last_sum([*group, *(job.pending.client for job in summed)]):
                    quorum = max(quorum, len(group))
                summed += self._add_up({client: cohort[client] for client in group}, quorum)
        summed.sort(key=lambda job: job.pending.client)
        losses = [total.loss for total in self._totals]
        rows = [total.rows for total in self._totals]
        return Collected(summed, self._left_out, mean_loss(losses, rows))

    def _cohorts(self, accepted: list[Accepted]) -> list[Cohort]:
        postponed = self._intake.plan.postponed([job.pending.client for job in accepted])
        cohorts: dict[tuple[bytes, Form], Cohort] = defaultdict(dict)
        for job in accepted:
            client = job.pending.client
            if client in postponed:
                self._left_out.append((job, "abandoned"))
            else:
                greeting = self._greetings[client]
                cohorts[greeting.topic, greeting.form][client] = job
        return list(cohorts.values())

    def _add_up(self, cohort: Cohort, quorum: int) -> list[Accepted]:
        """Give a cohort's sum to the aggregator, if `quorum` of its clients stay. Returns the jobs
        that are in the sum."""
        intake = self._intake
        greetings = {client: self._greetings[client] for client in cohort}
        secure = SecureSum(self._settings, greetings, partial(self._exchange, cohort), quorum)
        try:
            total: Contribution | None = self._total(secure, next(iter(cohort.values())).pending)
        except SumFailed as reason:
            total = None
            intake.note(f"A secure sum was given up: {reason}.")
        for client, why in secure.declined.items():
            intake.note(f"Client {intake.resolved.roster.names[client]} left a secure sum: {why}.")
        # Once a sum is unmasked, its sites will not add the same updates to other sites'.
        if total is None and secure.silent and intake.runtime.sites and not self._totals:
            intake.runtime.sites.play_again()
        kept = secure.clients if total else []
        for client in sorted(cohort.keys() - kept):
            outcome: JobOutcome = "dropped" if client in secure.silent else "abandoned"
            self._left_out.append((cohort[client], outcome))
        if total is None:
            return []
        self._totals.append(total)
        intake.aggregator.add_mean(total.tensors, total.weight, len(kept))
        jobs = (cohort[client] for client in kept)
        return [job._replace(reply=replace(job.reply, loss=total.loss)) for job in jobs]

    def _total(self, secure: SecureSum, member: PendingJob) -> Contribution:
        words, shifts = secure.run()
        device = self._intake.resolved.layout.device
        total = dequantize(words, secure.form, shifts, member.download, device)
        if total.rows <= 0 or not all_finite([total.tensors])[0]:
            raise SumFailed("it has no rows, or holds NaN or inf")
        return total

    def _exchange(self, cohort: Cohort, requests: Mapping[int, Message], take: Take) -> None:
        """One step of the protocol, with its traffic entered under each client's job."""
        runtime = self._intake.runtime
        distinct = {id(message): message for message in requests.values()}
        encoded = {key: message.payload() for key, message in distinct.items()}
        payloads = {client: encoded[id(message)] for client, message in requests.items()}
        sent_s = runtime.queue.now
        answered: dict[int, dict[str, int]] = {}

        def read(client: int, answer: EncodedPayload) -> None:
            if answer:
                take(client, Message.read(answer))
                answered[client] = {name: part.size for name, part in answer.items()}

        for client, (reached_s, due_s) in runtime.exchange(payloads, read).items():
            transfers = cohort[client].transfers
            for name, part in payloads[client].items():
                transfers.append(Transfer("down", name, part.size, sent_s, reached_s))
            for name, size in answered.get(client, {}).items():
                transfers.append(Transfer("up", name, size, reached_s, due_s))
