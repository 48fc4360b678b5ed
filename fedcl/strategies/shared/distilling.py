"""What the strategies whose server runs the model have in common."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.learners.shared.requirements import require_head
from fedcl.methods import Client, Layout, Learner, Method, Server, Training, Update, Visit
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean, discounted
from fedcl.methods.capabilities import alters_network, has, keeps_own_model
from fedcl.network import Payload, dense
from fedcl.network.bits.forms import Approximate, Form
from fedcl.strategies.base import Strategy

TEACHER = "teacher"
CLASSES = "classes"


class ClassifierStrategy(Strategy):
    """A strategy whose server runs the model, through `server.net()`."""

    needs_classes: ClassVar[bool] = True
    """False if it has a meaning for regression too."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        refusal = f"'{self.kind}' needs a classifier that ends in a linear layer. Use 'fedavg'."
        if self.needs_classes:
            layout.objective.require_classes(refusal, "strategy")
        require_head(layout, refusal, "strategy")
        if layout.initial()[str(layout.head)].ndim != 2:
            raise InputError(refusal, "strategy")
        return []

    def refuses(self, other: Method) -> str | None:
        return personal_model_conflict(other)


class TeacherStrategy(SummingStrategy, ClassifierStrategy):
    """Once per task, its server hands out a teacher, which it has made or chosen with the help of
    inputs that it found by gradient descent. Clients replace their loss with one that uses it."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        if any(isinstance(layer, torch.nn.Embedding) for layer in layout.module.modules()):
            raise InputError(
                f"'{self.kind}' moves inputs along gradients, which an embedding does not pass on. "
                "Use 'fedspace', or the learner 'replay'.",
                "strategy",
            )
        return notes

    def refuses(self, other: Method) -> str | None:
        return loss_conflict(other) or task_mixing_conflict(other) or super().refuses(other)

    def forms(self, layout: Layout) -> Mapping[str, Form | None]:
        """A teacher is an earlier global model, and so is close to the one that clients hold."""
        return {TEACHER: Approximate(is_difference=True)}

    def send(self, server: Server, visit: Visit) -> Payload:
        """With what `set_teacher` kept, for a client that has kept no download since then."""
        due = visit.seen < server.state.get("since", 0)
        return super().send(server, visit) | (server.state["handout"] if due else {})

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        return discounted(server, update), 1

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        return server.with_weights(total.result({}))


def personal_model_conflict(learner: Method) -> str | None:
    """Says why a learner with personal weights cannot be distilled, or None if it has none."""
    further = has(learner, "private", "added_tensors")
    if learner.personal or further or keeps_own_model(learner) or alters_network(learner):
        return "it needs all clients to run the one global model. Use 'fedavg' with this learner."
    return None


def task_mixing_conflict(learner: Method) -> str | None:
    """Says why a learner that mixes tasks in a batch cannot be used, or None if it does not."""
    if isinstance(learner, Learner) and learner.overrides("positions"):
        return "it takes each batch to be of the current task. Use 'fedavg' with this learner."
    return None


def loss_conflict(learner: Method) -> str | None:
    """A learner may have weighted the task loss, and then it cannot be exchanged."""
    if isinstance(learner, Learner) and learner.overrides("loss"):
        return "it replaces the loss that the other builds on. Use 'fedavg' with this learner."
    return None


def task_begins(server: Server) -> bool:
    """Whether a client has moved on since the teacher was chosen, or since the run began."""
    return bool(server.met) and server.position > server.state.get("position", 0)


def set_teacher(server: Server, teacher: Tensors, **further: Tensors) -> Server:
    """Keep the teacher, its known outputs and further parts, for `TeacherStrategy` to send."""
    classes = {"outputs": server.outputs(server.met).nonzero().squeeze(1)}
    parts = {TEACHER: teacher, CLASSES: classes, **further}
    return server.remember(handout=parts, since=server.round, position=server.position)


def read_teacher(payload: Payload) -> tuple[Tensors, list[int]]:
    """A handout's teacher, and the outputs that it knows."""
    return dense(payload, TEACHER), dense(payload, CLASSES)["outputs"].tolist()


def as_mask(client: Client, outputs: list[int]) -> Tensor:
    """States hold outputs as lists, which stay right when added tasks bring further outputs."""
    mask = torch.zeros(client.layout.catalog.outputs, dtype=torch.bool)
    mask[outputs] = True
    return mask.to(client.layout.device)
