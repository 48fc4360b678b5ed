"""A scenario resolved against its data."""

from functools import cached_property
from typing import Any

import torch

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog, Roster, Streams, build_streams
from fedcl.data.encoder import encoding_on
from fedcl.methods import Layout
from fedcl.methods.capabilities import Capabilities
from fedcl.metrics.names import ScoredModel
from fedcl.network import Links
from fedcl.privacy.sums import ReleasesSums
from fedcl.scenario.compatibility import check_combination
from fedcl.scenario.private import check_private_model, privacy_notes, resolve_privacy
from fedcl.scenario.schema import Scenario
from fedcl.scenario.secure import check_secure_rounds, secure_strategy
from fedcl.schedule import Timeline


def load_streams(
    scenario: Scenario, agreed: dict[str, Any] | None = None, site: str | None = None
) -> Streams:
    """Read a scenario's data, and divide it into each client's sequence of tasks."""
    data, tasks, clients, seed = scenario.data, scenario.tasks, scenario.clients, scenario.seed
    return build_streams(
        data, tasks, clients.partition, clients.count, seed, agreed=agreed, site=site
    )


class ResolvedScenario:
    """A scenario with all that follows from its data: the model's layout, the timeline, the links.

    It is the same on the server and on every client, and building it reads no example.

    `streams` are the run's data, where this process holds them already. `initial` is a
    `state_dict` to start from. `real` is true at real sites and their server.
    """

    def __init__(
        self,
        scenario: Scenario,
        catalog: Catalog,
        roster: Roster,
        device: torch.device,
        streams: Streams | None = None,
        initial: Tensors | None = None,
        real: bool = False,
    ) -> None:
        self.scenario, self.catalog, self.roster = scenario, catalog, roster
        self._streams = streams if scenario.strategy.needs_server_rows else None
        self.strategy = secure_strategy(scenario) if scenario.secure else scenario.strategy
        self.learner, self.seed = scenario.learner, scenario.seed
        self.clients = len(roster.names)
        schedule = scenario.schedule
        self.timeline = Timeline(schedule.boundaries, schedule.rounds_per_task, roster, self.seed)
        self.privacy = resolve_privacy(scenario, catalog, roster, self.timeline, real)
        self.tells_figures = not (self.privacy and real)
        """Whether clients report losses, scores and sizes. Real sites under privacy do not."""
        if self.privacy and isinstance(self.strategy, ReleasesSums):
            self.strategy = self.strategy.with_noise(self.privacy)
        self.methods = (self.strategy, *self.learner.parts)
        self._resolve_model(device, initial)
        self.shared = self.capabilities.shared
        self.models = self._scored_models()
        """The models that are scored, the one behind the headline figures first."""
        asked = scenario.clients
        if "count" in asked.model_fields_set and asked.count != self.clients:
            self.notes.append(
                f"clients.count is {asked.count}, but the client column names {self.clients}, so "
                f"there are {self.clients}. To deal the rows anew, set clients.partition too."
            )
        sampled = scenario.clients.sampling.size(self.clients)
        if sampled > self.clients:
            raise InputError(
                f"cannot sample {sampled} of {self.clients} clients", "clients.sampling.per_round"
            )
        self.rules = scenario.round_rules(sampled, self.clients)
        self.first_round, self.last_round = scenario.clients.stays(self.clients)
        self.waits = scenario.clients.availability.waits(roster, self.seed)
        self.links = Links.draw(scenario.network, scenario.clients.compute, self.clients, self.seed)
        self._check()

    def _resolve_model(self, device: torch.device, initial: Tensors | None) -> None:
        """Build the model, and let the methods review it and add their tensors."""
        model, training, methods = self.scenario.model, self.scenario.training, self.methods
        layout = Layout(model, self.catalog, self.seed, device, training.torch_dtype, initial)
        layout.positions = max(map(len, self.roster.orders))
        self.notes = [note for method in methods for note in method.review(layout, training)]
        self.notes += [
            f"Clients are trained one at a time, because '{method.kind}' has no batched form."
            for method in methods
            if not method.batchable
        ]
        for method in methods:
            layout.include(method.added_tensors(layout), method.settled_tensors(layout))
        self.layout, self.score = layout, layout.objective.score
        self.capabilities = Capabilities(self.strategy, self.learner, layout)

    def _check(self) -> None:
        check_combination(self.scenario, self.layout, self.capabilities, self.rules, self.timeline)
        if self.scenario.secure:
            check_secure_rounds(self.scenario, self.rules, self.roster)
        if self.privacy:
            check_private_model(self.privacy, self.layout, self.capabilities)
            self.notes += privacy_notes(self.scenario, self.privacy, self.clients)

    @cached_property
    def server_streams(self) -> Streams | None:
        """The data, if the strategy reads rows on the server. A deployed one loads its own copy."""
        scenario, streams = self.scenario, self._streams
        if not scenario.strategy.needs_server_rows:
            return None
        if streams is None:
            with encoding_on(self.layout.device):
                streams = load_streams(scenario)
            if streams.catalog.record["fingerprint"] != self.catalog.record["fingerprint"]:
                raise InputError("the server's copy of the data is not the sites'", "data")
        return streams.to(self.layout.device, self.layout.dtype)

    @property
    def filled(self) -> Scenario:
        """The scenario with the defaults that depend on its methods and data filled in."""
        evaluation = self.scenario.evaluation.model_copy(update={"model": self.models[0]})
        clients = self.scenario.clients.model_copy(update={"count": self.clients})
        model = self.scenario.model.settled()
        filled = {"evaluation": evaluation, "clients": clients, "model": model}
        return self.scenario.model_copy(update=filled)

    @property
    def has_client_models(self) -> bool:
        """Whether each client's own model is scored and saved."""
        return self.capabilities.personal or self.models != ("global",)

    @property
    def keeps_weights(self) -> bool:
        """Whether a client stores the tensors that it is also sent. `tables` may read them."""
        return self.has_client_models or bool(self.capabilities.having["tables"])

    @property
    def rounds(self) -> int:
        """The length of the run; an estimate where clients move on by their own progress."""
        ends = self.timeline.ends[:, -1]
        if not self.timeline.own_clock:
            return int(ends.max())
        return -(-int(ends.sum()) // self.rules.goal)

    @property
    def task_ends(self) -> list[int]:
        """The round in which each task ends; a mean where clients differ in that."""
        ends = self.timeline.ends.mean(0)
        return [round(end * self.rounds / ends[-1]) for end in ends]

    def _scored_models(self) -> tuple[ScoredModel, ...]:
        evaluation = self.scenario.evaluation
        default: ScoredModel = "local" if self.capabilities.personal else "global"
        models = (evaluation.model or default, *evaluation.also)
        if "global" in models and not self.capabilities.has_global:
            raise InputError(
                f"'{self.strategy.kind}' with '{self.learner.kind}' has no usable global model. "
                "Score 'local'.",
                "evaluation.model" if models[0] == "global" else "evaluation.also",
            )
        return tuple(dict.fromkeys(models))
