"""What a method is: pure functions of one client.

A hook returns a changed copy of the client and never changes a tensor in place. That is what
lets an update be rolled back, saved and moved to another process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedcl.client.importance import Effective, Labels, fisher
from fedcl.client.layout import Layout
from fedcl.client.penalty import Penalty
from fedcl.client.site import Site
from fedcl.client.training import Training
from fedcl.core.options import Component
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.network import WEIGHTS, Payload

State = dict[str, Any]
"""A tree of dicts with text keys, lists, tensors and plain values."""


@dataclass(frozen=True)
class Client:
    """What one method sees of one client."""

    id: int
    round: int
    position: int
    """The current task's place in this client's order, from 0."""
    weights: Tensors
    """The model's tensors. A method may add more: these are trained, and never sent."""
    state: State
    """This method's own memory of this client."""
    received: Tensors
    """The weights as they were after this round's download."""
    steps: int
    """Steps taken in this round so far."""
    lr: float
    """The learning rate of those steps."""
    practised: bool
    """Whether the client has trained on the current task. One that was away has not."""
    site: Site
    effective: Callable[[], Effective | None]
    """Gives the map from trained tensors to those that the model runs with, if there is one."""

    @property
    def layout(self) -> Layout:
        return self.site.layout

    @property
    def shared(self) -> Tensors:
        """The weights that travel."""
        return {name: self.weights[name] for name in self.site.shared}

    def shared_parameters(self, tensors: Tensors) -> Tensors:
        """Those of `tensors` that are named after a trainable parameter that travels."""
        return {n: tensors[n] for n in self.site.shared if n not in self.layout.buffers}

    def remember(self, **state: Any) -> "Client":
        return replace(self, state=self.state | state)

    def with_weights(self, weights: Tensors) -> "Client":
        """A copy in which `weights` replace those of the same names."""
        return replace(self, weights=self.weights | weights)

    def generator(self, purpose: str) -> np.random.Generator:
        """Random numbers addressed by the seed, `purpose`, this client, its task and the round."""
        return generator(self.site.seed, purpose, self.id, self.position, self.round)

    def fisher(self, labels: Labels = "true", limit: int | None = None) -> Tensors:
        """The diagonal Fisher information on this task's training rows, or `limit` of them."""
        draw = self.generator("fisher")
        rows = self.site.rows(self.id, [self.position], "train").sample(limit, draw)
        closed = self.site.closed(self.id, range(self.position + 1))
        return fisher(self.site, self.weights, self.effective(), rows, closed, labels, draw)


@dataclass(frozen=True)
class Step:
    """One client's training step. Rows of padding have a `share` of 0."""

    weights: Tensors
    inputs: Tensors
    """What `step_inputs` gave."""
    x: Tensor
    y: Tensor
    outputs: Tensor
    share: Tensor
    """Each row's share of the batch: `(per_row * share).sum()` is a mean over the real rows."""


class Method(Component):
    """The hooks that learners and the client halves of strategies have in common.

    `effective`, `loss` and `gradient` run in every step, under `torch.func.vmap` when clients are
    batched: they use tensors from their arguments only, and do not branch on their values.
    """

    def review(self, layout: Layout, training: Training) -> list[str]:
        """Notes for the user. Raises InputError where this method cannot work."""
        return []

    def private(self, layout: Layout) -> Sequence[str]:
        """The model's tensors that each client keeps to itself."""
        return ()

    def start_task(self, client: Client) -> Client:
        return client

    def end_task(self, client: Client) -> Client:
        return client

    def positions(self, client: Client) -> Sequence[int]:
        """Earlier or later tasks whose rows are trained on too."""
        return ()

    def learning_rate(self, client: Client, lr: float) -> float:
        return lr

    def penalty(self, client: Client) -> Penalty:
        """What is added to the loss throughout this round."""
        return Penalty()

    def step_inputs(self, client: Client) -> Tensors:
        """Constant tensors for the three hooks below."""
        return {}

    def effective(self, weights: Tensors, inputs: Tensors) -> Tensors:
        """The tensors that the model runs with, where they differ from the trained ones."""
        return {}

    def loss(self, step: Step) -> Tensor | None:
        """A further term of the loss."""
        return None

    def gradient(self, gradients: Tensors, weights: Tensors, inputs: Tensors) -> Tensors:
        """The gradients to step with."""
        return gradients

    def task_weights(self, client: Client, position: int) -> Tensors | None:
        """The tensors that score the task at `position` in place of the latest ones, or None if
        it cannot be scored yet."""
        return {}

    def tables(self, client: Client) -> dict[str, list[dict[str, Any]]]:
        """Rows for tables of this method's own in the run folder, by the table's name."""
        return {}

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)


class Learner(Method):
    """How one client avoids forgetting. It knows nothing of the network or of other clients."""


class ClientHalf(Method):
    """What a strategy does on a client."""

    personal: ClassVar[bool] = False
    """Whether clients keep weights of their own, so that there is no usable global model."""
    serverless: ClassVar[bool] = False
    """Whether uploads go to other clients, who do not know the weights that a round began with."""

    def receive(self, client: Client, payload: Payload) -> Client:
        """Take in the download."""
        return client.with_weights(dense(payload, WEIGHTS))

    def reply(self, client: Client) -> tuple[Client, Payload]:
        """The upload, after training."""
        return client, {WEIGHTS: client.shared}


def dense(payload: Payload, part: str) -> Tensors:
    """The dense tensors of a part; none if the part is absent."""
    return {name: t for name, t in payload.get(part, {}).items() if isinstance(t, Tensor)}
