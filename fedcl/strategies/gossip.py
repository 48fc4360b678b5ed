"""Decentralised averaging (Lian et al. 2017). Client i starts each round from

    sum over itself and its neighbours j of w_ij x_j,    w_ij = 1 / (1 + max(deg i, deg j))

with w_ii the rest (Metropolis weights), trains, and sends its weights to each neighbour. There is
no server: `Server` here is only the clients' mailboxes, and its model is their mean.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar, Literal

from pydantic import PositiveInt

from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Server, Update, Visit
from fedcl.methods.averaging import mix
from fedcl.methods.topology import PeerToPeer, Topology
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.strategies.base import Strategy

Graph = Literal["ring", "torus", "random", "complete"]


class Gossip(Strategy):
    """Each client mixes with its neighbours on a graph."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)
    reveals: ClassVar[str] = "its weights, to its neighbours"
    personal: ClassVar[bool] = True
    topology: ClassVar[Topology] = PeerToPeer()

    graph: Graph = "ring"
    """Who is whose neighbour. A torus is as near to square as the number of clients allows. A
    denser graph mixes faster, and sends more."""
    degree: PositiveInt = 4
    """How many neighbours a client has at most in a `random` graph, rounded up to an even number.
    The graph is made of random rings, so it is always connected. Raise it to mix faster."""

    def recipients(self, server: Server, client: int) -> int:
        return len(self.peers(server, client))

    def peers(self, server: Server, client: int) -> Sequence[int]:
        """The client's neighbours on the graph."""
        return neighbours(self.graph, server.clients, self.degree, server.seed)[client]

    def send(self, server: Server, visit: Visit) -> Payload:
        peers = self.peers(server, visit.client)
        if not peers:
            return {}
        shares = [1 / (1 + max(len(peers), len(self.peers(server, j)))) for j in peers]
        others = mix([_mailbox(server, j) for j in peers], shares)
        kept_share = next(iter(server.parameters.values())).new_tensor(1 - sum(shares))
        return {WEIGHTS: others, "share": {"own": kept_share}}

    def receive(self, client: Client, payload: Payload) -> Client:
        if not payload:
            return client
        share = float(dense(payload, "share")["own"])
        others = dense(payload, WEIGHTS)
        return client.with_weights(mix([client.shared, others], [share, 1 - share]))

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        sent = {str(update.client): update.weights for update in updates}
        server = server.remember(initial=server.state.get("initial", server.weights), **sent)
        everyone = [_mailbox(server, client) for client in range(server.clients)]
        return server.with_weights(mix(everyone, [1 / server.clients] * server.clients))


def _mailbox(server: Server, client: int) -> Tensors:
    sent: dict[str, Tensors] = server.state
    return sent.get(str(client), sent.get("initial", server.weights))


@lru_cache(maxsize=4)
def neighbours(graph: Graph, clients: int, degree: int, seed: int) -> list[list[int]]:
    """Builds the graph, and returns the neighbours of each client."""
    everyone = list(range(clients))
    if graph == "complete":
        return [[j for j in everyone if j != i] for i in everyone]
    rings = [everyone]
    if graph == "random":
        draw = generator(seed, "graph")
        rings = [draw.permutation(clients).tolist() for _ in range(math.ceil(degree / 2))]
    if graph == "torus":
        side = max(n for n in range(1, math.isqrt(clients) + 1) if clients % n == 0)
        rings = [everyone[n : n + side] for n in range(0, clients, side)]
        rings += [everyone[n::side] for n in range(side)]
    linked: list[set[int]] = [set() for _ in everyone]
    for ring in rings:
        for i, j in zip(ring, ring[1:] + ring[:1], strict=True):
            linked[i].add(j)
            linked[j].add(i)
    return [sorted(peers - {i}) for i, peers in enumerate(linked)]
