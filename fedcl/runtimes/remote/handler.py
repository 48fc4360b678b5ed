"""One site: a message in, a message out."""

from collections.abc import Callable
from pathlib import Path

import torch
from flwr.app import Message

from fedcl.client.examiner import Examiner
from fedcl.client.messages import Exam, Job
from fedcl.core.errors import InputError, RunError, suggest
from fedcl.network import pack
from fedcl.runtimes.launch import prepare
from fedcl.runtimes.local import build_worker
from fedcl.runtimes.remote import letters
from fedcl.runtimes.remote.admission import check_deployable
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
        self.plan, streams = prepare(scenario, device)
        names = [str(own) for own in self.plan.roster.names]
        if name not in names:
            raise InputError(f"the scenario has no client '{name}'. {suggest(name, names[:50])}")
        self.name, self.client, self.device, self.note = name, names.index(name), device, note
        self.fingerprint = fingerprint(scenario)
        self.worker = build_worker(self.plan, streams, None)
        self.examiner = Examiner(self.worker, scenario.evaluation.split)
        self.states = StateFolder(state, self.plan, name)
        self.over = False
        self.fault: InputError | RunError | None = None
        """Why it is over, unless the run is finished."""
        self._last_job: tuple[Letter, Letter] | None = None

    def answer(self, message: Message) -> Message:
        try:
            letter = self._answer(_read(message))
        except (InputError, RunError) as error:
            self.over, self.fault = True, error
            letter = letters.refusal(error)
        return Message(letter.records(), reply_to=message)

    def _answer(self, letter: Letter) -> Letter:
        match letter.header:
            case letters.Greeting() as greeting:
                return self._hello(greeting)
            case letters.Work() as work:
                # A job comes again when its reply was lost with the link.
                if self._last_job is None or self._last_job[0] != letter:
                    self._last_job = letter, self._train(work, letter)
                return self._last_job[1]
            case letters.Questions() as asked:
                weights = letter.weights(self.device)
                exam = Exam(self.client, asked.begun, asked.upto, asked.models, weights, asked.met)
                [scores] = self.examiner.score([(exam, self.states.load(asked.start))])
                return Letter(letters.Scores(scores=tuple(scores)))
            case letters.Farewell(start=start):
                return self._finish(start, letter)
            case letters.Refusal(reason=reason):
                raise InputError(f"the server turned this site away: {reason}")
        raise RunError(f"the server sent a '{letter.header.kind}', which only a site may send")

    def _hello(self, greeting: letters.Greeting) -> Letter:
        if greeting.protocol != letters.PROTOCOL:
            raise InputError(
                f"the server speaks protocol {greeting.protocol} and this site {letters.PROTOCOL}. "
                "Install the same release of fedcl on both."
            )
        self.states.enter(greeting.run)
        plan, order = self.plan, self.plan.roster.orders[self.client]
        hello = letters.Hello(
            client=self.name,
            fingerprint=self.fingerprint,
            scenario=portable(plan.scenario),
            catalog=plan.catalog,
            order=order,
            sizes=tuple(plan.roster.sizes[self.client, : len(order)].tolist()),
        )
        self.note(f"Reached the server as client {self.name}.")
        return Letter(hello)

    def _train(self, work: letters.Work, letter: Letter) -> Letter:
        job = Job(
            work.serial, self.client, work.round, work.repeat, work.position, work.closes,
            letter.parcel(self.device),
        )  # fmt: skip
        [(reply, state)] = self.worker.train([(job, self.states.load(work.start))])
        if self.states.finished:
            self.states.mark_finished(None)
        self.states.save(work.serial, state, {work.start, *work.keep})
        self.note(f"Round {work.round}: trained on {reply.examples:,} rows, loss {reply.loss:.4f}.")
        told = letters.Trained(
            examples=reply.examples, trained=reply.trained, loss=reply.loss, skipped=reply.skipped
        )
        return Letter(told, {name: pack(part) for name, part in reply.parcel.items()})

    def _finish(self, start: int | None, letter: Letter) -> Letter:
        own = []
        if start is not None and self.plan.keeps_weights:
            own = [(self.client, self.examiner.legacy(self.client, self.states.load(start)))]
        write_inputs(self.states.files, self.plan)
        write_models(self.states.files, self.plan, letter.weights(self.device), own)
        self.states.mark_finished(self.fingerprint)
        self.over = True
        return Letter(letters.Receipt())


def _read(message: Message) -> Letter:
    try:
        return Letter.read(message)
    except ValueError as error:
        raise RunError(
            f"the server cannot be understood ({error}). Install the same release of fedcl on both."
        ) from None
