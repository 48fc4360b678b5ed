"""A site's side of a run: it answers each of the server's requests."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from flwr.app import Message

from fedcl.client.state import ClientState
from fedcl.core.errors import InputError, RunError, suggest
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.data.encoder import encoding_on
from fedcl.runtimes.executor import ClientExecutor, prepare
from fedcl.runtimes.remote import answers, private, protocol
from fedcl.runtimes.remote.admission import check_deployable, hold_own_rows
from fedcl.runtimes.remote.door import Door, disclosure, quotable
from fedcl.runtimes.remote.introduction import Introduction
from fedcl.runtimes.remote.protocol import Packet
from fedcl.runtimes.remote.secure import CertifiedIdentity, SecureSite
from fedcl.runtimes.remote.site_budget import SiteBudget
from fedcl.runtimes.remote.state_folder import StateFolder
from fedcl.runtimes.remote.transport.credentials import Credentials
from fedcl.scenario import Scenario, fingerprint
from fedcl.scenario.migrations import under_recipe_1
from fedcl.server.outputs import write_inputs, write_models


class SiteHandler:
    """Answers the server's requests for one client.

    Claim `states` before calling `answer`. All that the site must remember is kept in that folder,
    so each message may be answered by a new process. Only the secrets of a secure sum are not.
    """

    def __init__(
        self,
        scenario: Scenario,
        name: str,
        state: Path,
        device: torch.device,
        note: Callable[[str], None],
    ) -> None:
        check_deployable(scenario)
        self.states = StateFolder(state, name)
        with suppress(InputError):  # Claiming the folder reports it.
            self.states.read_owner()
        if self.states.recipe == 1:
            scenario = under_recipe_1(scenario)
        self.scenario, self.name, self.device, self.note = scenario, name, device, note
        self.fingerprint = fingerprint(scenario)
        self.has_own_file = hold_own_rows(scenario)
        self._introduction = Introduction(scenario, name, self.states)
        self._door = Door(state, private=scenario.privacy is not None)
        self._agreement: dict[str, Any] | None = None
        self._last_job: tuple[Packet, Packet] | None = None
        self._secure: SecureSite | None = None
        if not self.has_own_file:  # a site's own file can be read only once the sites have agreed
            self._prepare(None)
        self.over = False
        self.fault: Exception | None = None
        """The error that stopped this site, if one did."""

    @cached_property
    def signature(self) -> str:
        """A digest of the scenario and the data files. It changes when a run is extended."""
        if self.has_own_file:
            digests = self._introduction.file_digests()
        else:
            digests = sorted(self.resolved.catalog.record["files"].values())
        return "/".join([self.fingerprint, *digests])

    @cached_property
    def budget(self) -> SiteBudget:
        """The site's own account of its privacy. Raises InputError if the ledger is not whole."""
        return SiteBudget(self.states, self.scenario.privacy)

    def certify(self, own: Credentials) -> None:
        """Give the site its certificate and key, with which it signs its keys for secure sums."""
        if self.scenario.secure:
            identity = CertifiedIdentity(own, self._name_of)
            self._secure = SecureSite(identity, self.states.path, self.note)

    def answer(self, message: Message) -> Message:
        """The reply to a request. An error becomes a refusal, and is kept in `fault`.

        If the audit log cannot be written, there is no reply, and RunError is raised.
        """
        try:
            asked = _read(message)
            packet = self._answer(asked)
        except Exception as error:
            self.over = True
            self.fault = error
            return self._door.refuse(error, message)
        is_job = isinstance(asked.header, protocol.TrainRequest)
        round = asked.expect(protocol.TrainRequest).job.round if is_job else None
        return self._door.send(packet, message, round)

    def preview(self) -> dict[str, Any]:
        """What this site would say of its data to a server now. It writes nothing."""
        self.states.read_owner()
        return disclosure(Packet(self._introduce(self.has_own_file, self.states.agreement)))

    @explaining_out_of_memory()
    def _answer(self, packet: Packet) -> Packet:
        if not private.answers(self.scenario, type(packet.header)):
            kind = packet.header.kind
            raise RunError(f"the server sent a '{kind}', whose answer privacy does not cover")
        if not isinstance(packet.header, protocol.JoinRequest | protocol.Ping | protocol.Refusal):
            self._apply_agreement()
        match packet.header:
            case protocol.JoinRequest() as request:
                return Packet(self._join(request))
            case protocol.Ping():
                return Packet(protocol.Receipt())
            case protocol.TrainRequest() as request:
                return self._once(packet, lambda: self._train(request, packet))
            case protocol.SumRequest():
                return self._once(packet, lambda: self._secure_site().answer(self.client, packet))
            case protocol.ScoreRequest(start=start):
                return answers.score(self.executor, self.client, packet, self._state(start))
            case protocol.MeasureRequest(start=start, request=wanted):
                wanted = replace(wanted, client=self.client, weights=packet.weights(self.device))
                usage = self.executor.meter.usage(wanted, self._state(start))
                return Packet(protocol.MeasureReply(usage=usage))
            case protocol.Shutdown(start=start, begun=begun):
                return self._finish(start, begun, packet)
            case protocol.Refusal(reason=reason):
                raise InputError(f"the server turned this site away: {reason}")
        raise RunError(f"the server sent a '{packet.header.kind}', which only a site may send")

    def _once(self, packet: Packet, work: Callable[[], Packet]) -> Packet:
        """A request comes again when its reply was lost with the link. It gets the same reply."""
        if self._last_job is None or self._last_job[0] != packet:
            self._last_job = packet, work()
        return self._last_job[1]

    def _join(self, request: protocol.JoinRequest) -> protocol.Header:
        budget = self.budget  # which refuses a folder whose ledger is not whole
        self.states.enter(request.run, request.agreement)
        summary = request.wants == "data_summary" or (
            self.has_own_file and request.agreement is None
        )
        reply = self._introduce(summary, request.agreement)
        self._introduction.remember()
        did = "Described its data to" if summary else "Reached"
        self.note(f"{did} the server as client {self.name}.")
        if self.scenario.privacy and not summary:
            self.note(budget.statement())
        return reply

    def _introduce(self, summary: bool, agreement: dict[str, Any] | None) -> protocol.Header:
        if summary:
            with encoding_on(self.device):
                return self._introduction.summary(agreement)
        self._apply_agreement()
        return self._introduction.catalog(self.resolved, self.client)

    def _apply_agreement(self) -> None:
        agreement = self._introduction.terms(self.states.agreement)
        if agreement is None and self.has_own_file:
            raise RunError(f"{self.states.path} has lost what the sites agreed on")
        if agreement is not None and agreement != self._agreement:
            self._prepare(agreement)

    def _prepare(self, agreement: dict[str, Any] | None) -> None:
        site = self.name if self.has_own_file else None
        self.resolved, streams = prepare(self.scenario, self.device, agreement, site, real=True)
        names = [str(own) for own in self.resolved.roster.names]
        if self.name not in names:
            hint = suggest(self.name, names[:50])
            raise quotable(InputError(f"the scenario has no client '{self.name}'. {hint}"))
        self.client, self._agreement, self._last_job = names.index(self.name), agreement, None
        streams = self._introduction.scorable(streams, self.client)
        self.executor = ClientExecutor(self.resolved, streams, client=self.client)

    def _state(self, version: int | None) -> ClientState:
        return self.states.load(version, self.resolved)

    def _train(self, request: protocol.TrainRequest, packet: Packet) -> Packet:
        job = answers.read_job(self.executor, self.client, packet)
        [(reply, state)] = self.executor.worker.train([(job, self._state(request.start))])
        if not self.scenario.privacy:
            done = f"trained on {reply.examples:,} rows, loss {reply.loss:.4f}."
        elif not reply.examples:
            done = "there is nothing new to send."
        elif release := self.budget.release(self.resolved, job, reply, state):
            reply = release.reply
            state = release.state
            how = "sent the stored upload again" if release.repeated else "trained privately"
            done = f"{how}. {self.budget.statement()}"
        else:
            self.note(f"Round {job.round}: nothing is sent, because the privacy budget is spent.")
            return private.NO_BUDGET
        if self.states.finished:
            self.states.mark_finished(None)
        self.states.save(job.serial, state, self.resolved, {request.start, *request.keep})
        self.note(f"Round {job.round}: {done}")
        reply = self._introduction.as_told(reply, self.resolved, self.client, job.position)
        answer = answers.upload(self.executor, reply)
        if not self.scenario.secure:
            return answer
        run = f"{self.states.run}/{self.fingerprint}"
        return self._secure_site().seal(self.resolved, run, self.client, packet, answer)

    def _secure_site(self) -> SecureSite:
        if self._secure is None:
            raise RunError("this site is not set up for secure aggregation")
        return self._secure

    def _name_of(self, client: int) -> str | None:
        names = self.resolved.roster.names
        return str(names[client]) if 0 <= client < len(names) else None

    def _finish(self, start: int | None, begun: int, packet: Packet) -> Packet:
        own = []
        if start is not None and self.resolved.keeps_weights:
            models = self.executor.evaluator.final_models(self.client, self._state(start), begun)
            own = [(self.client, models)]
        # After a rollback the folder would still hold models of tasks that were taken back.
        if own:
            shutil.rmtree(self.states.path / "clients", ignore_errors=True)
        write_inputs(self.states.files, self.resolved)
        write_models(self.states.files, self.resolved, packet.weights(self.device), own)
        self.states.mark_finished(self.signature)
        self.over = True
        return Packet(protocol.Receipt())


def _read(message: Message) -> Packet:
    try:
        return Packet.read(message)
    except protocol.ProtocolError as error:
        raise quotable(InputError(f"this site cannot join the server: {error}.")) from None
    except ValueError as error:
        cause = f"the server cannot be understood ({error})"
        raise quotable(RunError(f"{cause}. Install the same release of fedcl on both.")) from None
