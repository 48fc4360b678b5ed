"""Encodes a round's downloads. A part that many clients are sent is encoded once."""

from typing import NamedTuple

import numpy as np

from fedcl.client.messages import EncodedPayload
from fedcl.core.randomness import address
from fedcl.core.tensors import Tensors
from fedcl.data.examples import Mask
from fedcl.network import WEIGHTS, Encoded, Part, Payload, dense
from fedcl.network.broadcast import NOTHING, Broadcast, checksum
from fedcl.network.encoded import CODED
from fedcl.scenario.channels import channel_of, first_weights, rounds_between_turns
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import PendingJob
from fedcl.server.runtime import JobQueue
from fedcl.server.state import CoordinatorState

_LEAST_PACE = 0.5
_MOST_PACE = 4.0
"""A step takes between these multiples of its usual bytes, whatever the balance."""


class Download(NamedTuple):
    """One client's download."""

    payload: EncodedPayload
    weights: Tensors
    """The weights that the client will hold, and from which its upload is a difference."""


class _EncodedPart(NamedTuple):
    encoded: Encoded
    weights: Tensors
    sources: object
    """Keeps alive the objects by whose ids this is found."""


class Downloads:
    """Serves one round. Make it before the strategy sees the global model, which it may round."""

    def __init__(
        self, resolved: ResolvedScenario, state: CoordinatorState, queue: JobQueue
    ) -> None:
        self._resolved = resolved
        self._state = state
        self._queue = queue
        self._round = state.round + 1
        self._channel = channel_of(resolved, "down")
        self._parts: dict[tuple[str, int, int], _EncodedPart] = {}
        self._messages: dict[tuple[int, int, bool], Encoded] = {}
        self._broadcast = self._current_broadcast() if self._channel.follows else None

    def encode(self, client: int, payload: Payload) -> Download:
        """The download of a client, for which the strategy has made this payload."""
        if self._broadcast is not None:
            return self._as_steps(self._broadcast, client, payload)
        held = self._state.held.get(client)
        parts = {name: self._part(name, payload, held) for name in payload}
        weights = parts[WEIGHTS].weights if WEIGHTS in parts else {}
        return Download({name: part.encoded for name, part in parts.items()}, weights)

    def is_kept_without_update(self, pending: PendingJob) -> bool:
        """Whether a client that had nothing to send is to keep its new state. That holds the
        download, whose steps would otherwise be sent again in every round."""
        is_idle = pending.reply is not None and not pending.reply.examples
        return self._broadcast is not None and is_idle and self._resolved.privacy is None

    def kept(self, pending: PendingJob) -> None:
        """Note that the client keeps what this job has brought."""
        broadcast = self._broadcast
        if broadcast is not None and WEIGHTS in pending.job.payload:
            broadcast.holds[pending.client] = pending.version
        elif self._channel.sparsifies:
            self._state.held[pending.client] = pending.download

    def published(self, merged: Tensors, staying: Mask) -> Tensors:
        """The next global model: `merged`, as nearly as it can be sent to those `staying`."""
        broadcast = self._broadcast
        if broadcast is None:
            return merged
        resolved = self._resolved
        settled = resolved.layout.settled(int(self._state.client_table.position.max()))
        return broadcast.publish(
            channel_of(resolved, "down", keeps_residual=True),
            {name: value for name, value in merged.items() if name not in settled},
            key=address(resolved.seed, "broadcast", self._round),
            budget=self._budget(broadcast, merged, staying),
            keep=(broadcast.version + 1) % self._rounds_per_anchor == 0,
        )

    @property
    def _rounds_per_anchor(self) -> int:
        """As many as pass between a client's turns, so that it is sent one kept step in each."""
        # A tensor that has become final must be so in the anchor too.
        return 1 if self._resolved.layout.settles else rounds_between_turns(self._resolved)

    def _budget(self, broadcast: Broadcast, merged: Tensors, staying: Mask) -> float:
        """The bytes of the next step, such that the downloads have their bits on average."""
        sampled = self._resolved.rules.goal
        rounds = self._rounds_per_anchor
        # A kept step reaches everyone who stays, and any other step those of the next round.
        receivers = (max(int(staying.sum()), sampled) + (rounds - 1) * sampled) / rounds
        usual = self._channel.share(merged) * sampled / receivers
        surplus = (broadcast.balance - broadcast.unsent(staying)) / receivers
        # A surplus or a debt is spread out, since the steps of one anchor should be alike.
        return min(max(usual + surplus / (2 * rounds), _LEAST_PACE * usual), _MOST_PACE * usual)

    def _current_broadcast(self) -> Broadcast:
        state = self._state
        clients = self._resolved.clients
        broadcast = state.broadcast = state.broadcast or Broadcast.at(state.weights, clients)
        added = clients - len(broadcast.holds)
        broadcast.holds = np.pad(broadcast.holds, (0, added), constant_values=NOTHING)
        # An extension may have added outputs, and a Flower app may have changed the weights.
        if broadcast.checksum != checksum(state.weights) or broadcast.version != state.version:
            state.weights = broadcast.restart(self._channel, state.weights, state.version)
        return broadcast

    def _as_steps(self, broadcast: Broadcast, client: int, payload: Payload) -> Download:
        if WEIGHTS not in payload:  # The client may then hold another model, or none.
            return Download({name: self._part(name, payload, None).encoded for name in payload}, {})
        model = self._state.weights
        wanted = None if payload[WEIGHTS] is model else self._part(WEIGHTS, payload, model)
        encoded = {WEIGHTS: self._message(broadcast, client, wanted)}
        for name in [name for name in payload if name != WEIGHTS]:
            encoded[name] = self._part(name, payload, model).encoded
        for name in filter(self._channel.is_under_bits, payload):
            # A whole model is a cost of joining, and the steps are not starved to make up for it.
            coded = encoded[name].entries.get(CODED)
            sent = Encoded({} if coded is None else {CODED: coded}).size
            broadcast.balance += self._channel.share(payload[name]) - sent
        return Download(encoded, model | wanted.weights if wanted else model)

    def _message(self, broadcast: Broadcast, client: int, wanted: _EncodedPart | None) -> Encoded:
        held = int(broadcast.holds[client])
        is_seeded = held < broadcast.oldest and self._queue.has_first_weights(client)
        which = id(wanted), held, is_seeded
        if which not in self._messages:
            first = first_weights(self._resolved) if is_seeded else {}
            way = broadcast.catch_up(held, first)
            self._messages[which] = broadcast.message(way, wanted.encoded if wanted else None)
        return self._messages[which]

    def _part(self, name: str, payload: Payload, held: Tensors | None) -> _EncodedPart:
        part: Part = payload[name]
        which = name, id(part), id(held)
        if which not in self._parts:
            channel = self._channel
            key = address(self._resolved.seed, "download", self._round, name)
            encoded, _ = channel.encode(name, part, reference=held, key=key, beside=payload)
            decoded = {WEIGHTS: channel.decode(name, encoded, held)} if name == WEIGHTS else {}
            self._parts[which] = _EncodedPart(encoded, dense(decoded, WEIGHTS), (part, held))
        return self._parts[which]
