"""How a client answers a request to train or to score, at a site or in a user's Flower app."""

from dataclasses import replace

from fedcl.client.state import ClientState
from fedcl.runtimes.executor import ClientExecutor
from fedcl.runtimes.remote.protocol import (
    Packet,
    ScoreReply,
    ScoreRequest,
    TrainReply,
    TrainRequest,
)
from fedcl.runtimes.remote.records import to_record


def train(
    executor: ClientExecutor, client: int, packet: Packet, state: ClientState
) -> tuple[Packet, ClientState]:
    """Run the packet's job from `state`. Returns the reply, and the state that it leads to."""
    layout, request = executor.context.layout, packet.expect(TrainRequest)
    job = replace(request.job, client=client, payload=packet.payload(layout.device))
    [(reply, state)] = executor.worker.train([(job, state)])
    parts = {name: to_record(part, layout.saved) for name, part in reply.payload.items()}
    return Packet(TrainReply(reply=reply), parts), state


def score(executor: ClientExecutor, client: int, packet: Packet, state: ClientState) -> Packet:
    """Score the models that the packet asks about, on the client's held-out rows."""
    weights = packet.weights(executor.context.layout.device)
    request = replace(packet.expect(ScoreRequest).request, client=client, weights=weights)
    found = executor.evaluator.score([(request, state)])
    return Packet(ScoreReply(scores=tuple(found.scores[0]), counts=tuple(found.counts)))
