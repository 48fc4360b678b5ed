"""The global model as a site is sent it for scoring and at the end.

Where downloads are coded steps, so is this. A whole model would cost more than a task's training.
"""

from collections.abc import Callable

from flwr.app import ArrayRecord

from fedcl.core.tensors import Tensors
from fedcl.network import WEIGHTS
from fedcl.network.broadcast import NOTHING, Broadcast, Start, checksum, receive
from fedcl.network.encoded import CODED
from fedcl.network.records import to_record
from fedcl.scenario.channels import channel_of, first_weights
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.protocol import Packet, pack_weights


class ModelPacker:
    """Packs one model for many sites. `broadcast` is the run's, if it has one yet."""

    def __init__(
        self,
        resolved: ResolvedScenario,
        weights: Tensors,
        broadcast: Broadcast | None,
        has_first_weights: Callable[[int], bool],
    ) -> None:
        self._weights = weights
        self._has_first_weights = has_first_weights
        self._packed: dict[object, dict[str, ArrayRecord]] = {}
        self._broadcast = None
        if weights and channel_of(resolved, "down").follows:
            is_current = broadcast is not None and broadcast.checksum == checksum(weights)
            self._broadcast = broadcast if is_current else Broadcast.at(weights, resolved.clients)
            self._first = first_weights(resolved)

    def parts(self, client: int, *, has_state: bool) -> dict[str, ArrayRecord]:
        """The parts of a site's packet. `has_state` says if its request names a saved state."""
        broadcast = self._broadcast
        if broadcast is None:
            return self._whole()
        is_known = has_state and client < len(broadcast.holds)
        held = int(broadcast.holds[client]) if is_known else NOTHING
        first = self._first if self._has_first_weights(client) else {}
        way = broadcast.catch_up(held, first)
        if way.start is Start.SCRATCH:
            return self._whole()
        key = way.start, len(way.steps)
        if key not in self._packed:
            self._packed[key] = {WEIGHTS: to_record(broadcast.message(way, None))}
        return self._packed[key]

    def _whole(self) -> dict[str, ArrayRecord]:
        if None not in self._packed:
            self._packed[None] = pack_weights(self._weights)
        return self._packed[None]


def unpack_model(resolved: ResolvedScenario, packet: Packet, held: Tensors | None) -> Tensors:
    """The model in a packet, for a site whose state holds `held`. It is empty if there is none."""
    device = resolved.layout.device
    if CODED not in packet.parts.get(WEIGHTS, {}):
        return packet.weights(device)
    encoded = packet.payload(device)[WEIGHTS]
    return receive(channel_of(resolved, "down"), encoded, held, first_weights(resolved)).model
