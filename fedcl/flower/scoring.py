"""Scores a Flower app's clients after a round, and reports the result as Flower's metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, Message, MessageType, MetricRecord

from fedcl.client.messages import EvalRequest
from fedcl.core.randomness import generator
from fedcl.flower import plain
from fedcl.flower.members import Members, by_node, read_packet
from fedcl.flower.options import NodeSampling
from fedcl.metrics.continual import forgetting, mean, mean_score
from fedcl.metrics.names import is_loss
from fedcl.runtimes.remote.protocol import Packet, ScoreRequest, pack_weights
from fedcl.runtimes.remote.queue import StateVersions
from fedcl.runtimes.remote.records import TTL_S
from fedcl.runtimes.remote.validation import read_scores
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.state import CoordinatorState


class Scorer:
    """Asks clients to score their tasks so far, and remembers the scores at each task's end."""

    def __init__(
        self, members: Members, versions: StateVersions, note: Callable[[str], None]
    ) -> None:
        self.members, self.versions, self.note = members, versions, note
        self._history: defaultdict[int, dict[int, list[float | None]]] = defaultdict(dict)
        """By client and position, the client's latest scores while it was on that task."""
        self._asked: dict[int, tuple[int, EvalRequest | None]] = {}
        self._sent: list[Message] = []

    def messages(
        self, resolved: ResolvedScenario, state: CoordinatorState, position: int,
        arrays: ArrayRecord, config: Mapping[str, Any], sampling: NodeSampling,
    ) -> list[Message]:  # fmt: skip
        """The messages to the clients that are scored after a round on the task at `position`."""
        online = [c for c in self.members.online if self.members.clients[c].node is not None]
        count = max(int(sampling.fraction_evaluate * len(online)), sampling.min_evaluate_nodes)
        order = generator(resolved.seed, "evaluated nodes", state.round).permutation(online)
        models = resolved.models
        weights = pack_weights(state.weights if "global" in models else {})
        self._asked, self._sent = {}, []
        for client in sorted(order[: count if sampling.fraction_evaluate else 0].tolist()):
            member, request = self.members.clients[client], None
            content = plain.request(arrays, config)
            if member.summary:
                begun = min(position + 1, len(member.summary.tasks))
                request = EvalRequest(client, begun, begun, models, {}, tuple(state.met))
                header = ScoreRequest(start=self.versions.accepted.get(client), request=request)
                content = Packet(header, weights).records(config)
            self._asked[member.node or 0] = client, request
            self._sent.append(Message(content, member.node or 0, MessageType.EVALUATE, ttl=TTL_S))
        return self._sent

    def metrics(
        self, resolved: ResolvedScenario, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The mean score and forgetting, beside the means of plain clients' own metrics."""
        scores, forgotten, others = [], [], []
        for node, reply in by_node(self._sent, replies).items():
            if node not in self._asked:
                continue
            client, request = self._asked[node]
            if request is None:
                others += [reply.content] if reply.has_content() else []
                continue
            try:
                [found] = read_scores(resolved, request, read_packet(reply)).scores
            except ValueError as error:
                name = self.members.clients[client].name
                self.note(f"Client {name} sent no scores: {str(error).rstrip('.')}.")
                continue
            own, history = {s.position: s.score for s in found}, self._history[client]
            history[request.begun - 1] = [own.get(position) for position in range(request.begun)]
            scores += [(client, score) for score in own.values()]
            matrix = [history.get(position, []) for position in range(request.begun)]
            forgotten.append(forgetting(matrix, lower_is_better=is_loss(resolved.score)))
        metrics = plain.mean_metrics(others)
        if (score := mean_score(scores)) is not None:
            metrics[resolved.score] = score
            if (lost := mean(forgotten)) is not None or len(scores) == len(forgotten):
                metrics["forgetting"] = lost or 0.0  # Nothing can be forgotten in the first task.
        return metrics or None
