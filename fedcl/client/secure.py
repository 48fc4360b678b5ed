"""Clients under secure aggregation: a reply's upload stays behind, and leaves only under masks."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, cast

from fedcl.client.class_weights import weighted_rows
from fedcl.client.messages import EncodedPayload, Job, Reply
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.methods import Server, Update
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.passes import FunctionalNet
from fedcl.network import WEIGHTS, Encoded, Payload, dense, pack
from fedcl.privacy.secure.messages import Message
from fedcl.privacy.secure.primitives import digest
from fedcl.privacy.secure.quantization import Bits, Contribution
from fedcl.privacy.secure.site import Identity, Participant, Release
from fedcl.privacy.shares import LARGEST
from fedcl.scenario.channels import channel_of
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.training.single import functional_model

_START = "#start"


def unsealed(upload: Payload, start: Tensors | None) -> EncodedPayload:
    """An upload as `SecureClients.seal` takes it. It is never sent, so it has no codec.

    `start` is the weights that the client trained from, where its download alone does not tell.
    """
    parts = upload if start is None else {**upload, _START: start}
    return {name: Encoded(part) for name, part in parts.items()}


class SecureClients:
    """The secure sums that this process's clients are in the middle of.

    `run` names the run and its scenario. `identity` and `approve` are those of a real site.
    """

    def __init__(
        self,
        resolved: ResolvedScenario,
        run: str = "",
        identity: Identity | None = None,
        approve: Callable[[Release], None] = lambda release: None,
    ) -> None:
        assert resolved.scenario.secure and isinstance(resolved.strategy, SummingStrategy)
        self._resolved = resolved
        self._run = run
        self._settings = resolved.scenario.secure
        self._strategy = resolved.strategy
        self._identity = identity or Identity()
        self._approve = approve
        self._subjects: dict[int, tuple[int, bytes, bytes]] = {}
        self._participants: dict[int, Participant] = {}
        self._download: tuple[Encoded | None, Tensors] = None, {}
        self._digest: tuple[Tensors, bytes] = {}, b""

    def seal(self, job: Job, reply: Reply) -> Reply:
        """The reply that may leave the client. It has keys in place of the upload and the loss,
        and says of its rows only whether there were any."""
        self.forget(job.client)
        sealed = replace(reply, examples=min(reply.examples, 1), skipped=min(reply.skipped, 1))
        if not reply.examples:
            return replace(sealed, payload={}, loss=0.0)
        contribution = self._contribution(job, reply)
        if isinstance(contribution, str):
            return replace(sealed, payload=Message.declining(contribution).payload(), loss=0.0)
        subject = job.round, contribution.form.to_bytes(), self._hash(contribution.reference)
        topic = digest(self._run, *subject)
        self._subjects[job.client] = subject
        participant = self._participants[job.client] = Participant(
            settings=self._settings,
            client=job.client,
            topic=topic,
            contribution=contribution,
            identity=self._identity,
            approve=self._approve,
        )
        return replace(sealed, payload=participant.greeting.payload(), loss=0.0)

    def answer(self, client: int, request: EncodedPayload) -> EncodedPayload:
        """A client's answer to a message of the sum. It is empty if the client is in no sum."""
        participant = self._participants.get(client)
        return participant.answer(Message.read(request)).payload() if participant else {}

    def topic_in(self, run: str, client: int) -> bytes:
        """The topic that a client's latest sum would have if its run went by the name `run`."""
        return digest(run, *self._subjects[client])

    def forget(self, client: int) -> None:
        """Drop a client's secrets and its update."""
        self._participants.pop(client, None)
        self._subjects.pop(client, None)

    def _contribution(self, job: Job, reply: Reply) -> Contribution | str:
        """What the strategy would take from this reply, or else what is wrong with it."""
        resolved = self._resolved
        payload = cast(Payload, {name: part.entries for name, part in reply.payload.items()})
        if _START in payload:
            start = cast(Tensors, payload.pop(_START))
        else:
            start = self._decoded(job.payload.get(WEIGHTS))
        layout = resolved.layout
        resting = layout.resting(job.position)  # which only some clients are still sent
        start = {name: value for name, value in start.items() if name not in resting}
        # A strategy checks whole models, so what rests is filled in with its first values.
        rest = {name: layout.initial()[name] for name in resting.intersection(resolved.shared)}
        whole = {WEIGHTS: {**payload[WEIGHTS], **rest}} if WEIGHTS in payload else {}
        server = Server(
            weights=start | rest,
            clients=resolved.clients,
            state=_Unknown(),
            round=job.round,
            seed=resolved.seed,
            layout=layout,
            position=job.position,
            _model=self._model,
        )
        if fault := resolved.capabilities.fault(server, payload | whole):
            return fault
        task = resolved.roster.orders[job.client][job.position]
        update = Update(
            client=job.client,
            payload=payload,
            examples=weighted_rows(job, reply),
            start=start,
            loss=reply.loss,
            task=task,
        )
        tensors, weight = self._strategy.contribution(server, update)
        bits: dict[str, Bits] = {}
        for name in tensors:
            # The entries of one buffer, such as a running variance, can be of very different sizes.
            if name.rpartition("/")[2] in layout.buffers:
                bits[name] = 128
            elif declared := self._strategy.precise_sums.get(name.partition("/")[0]):
                bits[name] = declared
        contribution = Contribution(
            tensors=tensors,
            weight=weight,
            rows=reply.examples,
            loss=reply.loss,
            reference=start,
            bits=bits,
            bound=LARGEST if resolved.privacy and resolved.privacy.is_distributed else None,
        )
        return contribution.fault() or contribution

    def _decoded(self, encoded: Encoded | None) -> Tensors:
        """A round's clients are all sent one object, which is decoded once."""
        if encoded is not self._download[0]:
            channel = channel_of(self._resolved, "down")
            parts = {WEIGHTS: channel.decode(WEIGHTS, encoded)} if encoded else {}
            self._download = encoded, dense(parts, WEIGHTS)
        return self._download[1]

    def _hash(self, weights: Tensors) -> bytes:
        known = self._digest[0]
        if weights.keys() != known.keys() or any(
            tensor is not known[name] for name, tensor in weights.items()
        ):
            self._digest = weights, digest(pack(Encoded(dict(sorted(weights.items())))))
        return self._digest[1]

    @cached_property
    def _model(self) -> FunctionalNet:
        return functional_model(self._resolved.layout)


class _Unknown(dict[str, Any]):
    """Stands for the server's state, so that a strategy cannot take it for empty."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RunError(
            "under secure aggregation a strategy's 'contribution' and 'fault' run on the client, "
            "which does not have `server.state`. Read it in 'apply_total'."
        )

    __getitem__ = __contains__ = __iter__ = __len__ = get = items = keys = values = _refuse
