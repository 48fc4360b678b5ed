"""How a client answers a request to train or to score, at a site or in a user's Flower app."""

from dataclasses import replace

from fedcl.client.messages import Job, Reply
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


def read_job(executor: ClientExecutor, client: int, packet: Packet) -> Job:
    """The packet's job with its download. It is this `client`'s, whatever the server calls it."""
    download = packet.payload(executor.context.layout.device)
    return replace(packet.expect(TrainRequest).job, client=client, payload=download)


def upload(executor: ClientExecutor, reply: Reply) -> Packet:
    """A reply to a job, as a packet."""
    order = executor.context.layout.saved
    parts = {name: to_record(part, order) for name, part in reply.payload.items()}
    return Packet(TrainReply(reply=reply), parts)


def score(executor: ClientExecutor, client: int, packet: Packet, state: ClientState) -> Packet:
    """Score the models that the packet asks about, on the client's held-out rows."""
    weights = packet.weights(executor.context.layout.device)
    request = replace(packet.expect(ScoreRequest).request, client=client, weights=weights)
    found = executor.evaluator.score([(request, state)])
    return Packet(ScoreReply(scores=tuple(found.scores[0]), counts=tuple(found.counts)))
