"""One site: a message in, a message out."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from flwr.app import Message

from fedcl.client.examiner import Examiner
from fedcl.client.inspector import Inspector
from fedcl.client.messages import Exam, Inspection, Job
from fedcl.core.errors import InputError, RunError, suggest
from fedcl.data import sites
from fedcl.network import pack
from fedcl.runtimes.local import build_worker
from fedcl.runtimes.prepare import prepare
from fedcl.runtimes.remote import letters
from fedcl.runtimes.remote.admission import check_deployable, hold_own_rows
from fedcl.runtimes.remote.letters import Letter
from fedcl.runtimes.remote.states import StateFolder
from fedcl.scenario import Scenario, fingerprint, portable
from fedcl.server.outputs import write_inputs, write_models


class SiteHandler:
    """Answers for one client, while its `states` are claimed. All it must remember is on disk."""

    def __init__(
        self,
        scenario: Scenario,
        name: str,
        state: Path,
        device: torch.device,
        note: Callable[[str], None],
    ) -> None:
        check_deployable(scenario)
        self.scenario, self.name, self.device, self.note = scenario, name, device, note
        self.fingerprint, self.states = fingerprint(scenario), StateFolder(state, name)
        self._own_rows = hold_own_rows(scenario)
        self._agreement: dict[str, Any] | None = None
        self._last_job: tuple[Letter, Letter] | None = None
        if not self._own_rows:  # else its rows cannot be read until the sites have agreed
            self._prepare(None)
        self.over = False
        self.fault: InputError | RunError | None = None
        """Why it is over, unless the run is finished."""

    @cached_property
    def signature(self) -> str:
        """Changes if the site has more to learn: with its scenario, or with its own file."""
        scenario = self.scenario
        if self._own_rows:
            known = sites.summarise(scenario.data, scenario.seed, self.name, self.states.agreement)
        else:
            known = self.plan.catalog.record
        return "/".join([self.fingerprint, *sorted(known["files"].values())])

    def answer(self, message: Message) -> Message:
        try:
            letter = self._answer(_read(message))
        except (InputError, RunError) as error:
            self.over, self.fault = True, error
            letter = letters.excuse(error)
        return Message(letter.records(), reply_to=message)

    def _answer(self, letter: Letter) -> Letter:
        if isinstance(
            letter.header, letters.Work | letters.Questions | letters.Measure | letters.Farewell
        ):
            self._keep_to_agreement()
        match letter.header:
            case letters.Greeting() as greeting:
                return Letter(self._introduce(greeting))
            case letters.Work() as work:
                # A job comes again when its reply was lost with the link.
                if self._last_job is None or self._last_job[0] != letter:
                    self._last_job = letter, self._train(work, letter)
                return self._last_job[1]
            case letters.Questions() as asked:
                exam = Exam(
                    self.client, asked.begun, asked.upto, asked.models,
                    letter.weights(self.device), asked.met, asked.tallied,
                )  # fmt: skip
                grades = self.examiner.score([(exam, self.states.load(asked.start, self.plan))])
                scores, tallies = tuple(grades.scores[0]), tuple(grades.tallies)
                return Letter(letters.Scores(scores=scores, tallies=tallies))
            case letters.Measure(start=start, position=position, model=model):
                inspection = Inspection(self.client, position, model, letter.weights(self.device))
                usage = self.inspector.usage(inspection, self.states.load(start, self.plan))
                return Letter(letters.Measured(usage=usage))
            case letters.Farewell(start=start, begun=begun):
                return self._finish(start, begun, letter)
            case letters.Refusal(reason=reason):
                raise InputError(f"the server turned this site away: {reason}")
        raise RunError(f"the server sent a '{letter.header.kind}', which only a site may send")

    def _introduce(self, greeting: letters.Greeting) -> letters.Summary | letters.Hello:
        self.states.enter(greeting.run, greeting.agreement)
        scenario, name = self.scenario, self.name
        who: dict[str, Any] = {
            "client": name, "fingerprint": self.fingerprint, "scenario": portable(scenario)
        }  # fmt: skip
        if greeting.wants == "summary" or (self._own_rows and greeting.agreement is None):
            # A site with another scenario says who it is all the same, and is told what differs.
            own = self._own_rows and sites.summarise(
                scenario.data, scenario.seed, name, greeting.agreement
            )
            self.note(f"Described its data to the server as client {name}.")
            return letters.Summary(**who, summary=own or {})
        self._keep_to_agreement()
        order = self.plan.roster.orders[self.client]
        sizes = tuple(self.plan.roster.sizes[self.client, : len(order)].tolist())
        self.note(f"Reached the server as client {name}.")
        return letters.Hello(**who, catalog=self.plan.catalog, order=order, sizes=sizes)

    def _keep_to_agreement(self) -> None:
        agreement = self.states.agreement
        if agreement is None and self._own_rows:
            raise RunError(f"{self.states.path} has lost what the sites agreed on")
        if agreement is not None and agreement != self._agreement:
            self._prepare(agreement)

    def _prepare(self, agreement: dict[str, Any] | None) -> None:
        site = self.name if self._own_rows else None
        self.plan, streams = prepare(self.scenario, self.device, agreement, site)
        names = [str(own) for own in self.plan.roster.names]
        if self.name not in names:
            hint = suggest(self.name, names[:50])
            raise InputError(f"the scenario has no client '{self.name}'. {hint}")
        self.client, self._agreement, self._last_job = names.index(self.name), agreement, None
        self.worker = build_worker(self.plan, streams, None)
        self.examiner = Examiner(self.worker, self.scenario.evaluation.split)
        self.inspector = Inspector(self.worker, self.scenario.evaluation.split)

    def _train(self, work: letters.Work, letter: Letter) -> Letter:
        job = Job(
            work.serial, self.client, work.round, work.repeat, work.position, work.closes,
            letter.parcel(self.device),
        )  # fmt: skip
        [(reply, state)] = self.worker.train([(job, self.states.load(work.start, self.plan))])
        if self.states.finished:
            self.states.mark_finished(None)
        self.states.save(work.serial, state, self.plan, {work.start, *work.keep})
        self.note(f"Round {work.round}: trained on {reply.examples:,} rows, loss {reply.loss:.4f}.")
        told = letters.Trained(
            examples=reply.examples, trained=reply.trained, loss=reply.loss, skipped=reply.skipped
        )
        return Letter(told, {name: pack(part) for name, part in reply.parcel.items()})

    def _finish(self, start: int | None, begun: int, letter: Letter) -> Letter:
        own = []
        if start is not None and self.plan.keeps_weights:
            state = self.states.load(start, self.plan)
            own = [(self.client, self.examiner.legacy(self.client, state, begun))]
        write_inputs(self.states.files, self.plan)
        write_models(self.states.files, self.plan, letter.weights(self.device), own)
        self.states.mark_finished(self.signature)
        self.over = True
        return Letter(letters.Receipt())


def _read(message: Message) -> Letter:
    try:
        return Letter.read(message)
    except letters.ProtocolError as error:
        raise InputError(f"this site cannot join the server: {error}.") from None
    except ValueError as error:
        raise RunError(
            f"the server cannot be understood ({error}). Install the same release of fedcl on both."
        ) from None
