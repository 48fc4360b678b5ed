"""What the learners that give each task tensors of its own have in common.

Averaging has a meaning only if all clients train the same entries for the same task. So whatever
says which entries those are is itself a shared tensor, and reaches a client that was away.
"""

from typing import ClassVar

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.methods import BaseStrategy, Client, Frozen, Layout, Learner, Method, Training
from fedcl.methods.capabilities import require_task_labels, trains_own_way

POSITION = "isolation:position"
"""The position of the task that the shared tensors have been set up for."""
MOST_TASKS = 255


class InTurn(Learner):
    """Sets the shared tensors up once for each task, however late a client comes to it."""

    in_step: ClassVar[bool] = True

    def review(self, layout: Layout, training: Training) -> list[str]:
        if layout.head is None:
            raise InputError(
                f"'{self.kind}' needs a classifier. Use a learner such as 'ewc'.", "learner"
            )
        return []

    def refuses(self, other: Method) -> str | None:
        if not isinstance(other, BaseStrategy):
            if other.stores or other.rehearses or other.generative:
                return "each has its own way to keep past tasks. Use one of them alone."
        elif not other.topology.has_server:
            return "clients agree on a task's tensors through a common download. Use 'fedavg'."
        elif trains_own_way(other):
            return "the strategy takes the model to be one network for all tasks. Use 'fedavg'."
        return None

    def added_tensors(self, layout: Layout) -> Tensors:
        return {POSITION: torch.tensor([-1])}

    def begin(self, client: Client) -> Tensors:
        """The weights that differ as a task begins."""
        return {}

    def start_round(self, client: Client) -> Client:
        if set_up_for(client.weights) >= client.position:
            return client
        now = torch.full_like(client.weights[POSITION], client.position)
        return client.with_weights(self.begin(client) | {POSITION: now})


class Isolating(InTurn):
    """Keeps, for each task, what it needs beside the tensors that are frozen for it."""

    needs_task_labels: ClassVar[bool] = True

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        require_task_labels(self.kind, layout)
        return notes

    def finish(self, client: Client) -> Client:
        """Changes the weights of a task that ends, before they are kept."""
        return client

    def keep(self, client: Client) -> Tensors:
        """What a task that ends keeps for itself."""
        return {}

    def restore(self, client: Client, position: int, kept: Tensors) -> Tensors:
        """The `task_weights` of a task that has ended."""
        return kept

    def end_task(self, client: Client) -> Client:
        # After a long absence the download is set up for a later task, and holds none of this one.
        kept: Tensors = {}
        if set_up_for(client.weights) == client.position:
            client = self.finish(client)
            kept = self.keep(client)
        return client.remember(tasks=[*client.state.get("tasks", []), kept])

    def task_weights(self, client: Client, position: int) -> Tensors | None:
        tasks: list[Tensors] = client.state.get("tasks", [])
        if position < len(tasks):
            return self.restore(client, position, tasks[position])
        return {} if position == client.position else None


class Claiming(Isolating):
    """Each task claims places in the hidden layers for good: entries of kernels, or units.

    A place's owner is 1 + the position of the first task that claimed it, and 0 while it is free.
    Integers are merged by their maximum, so a place is taken once any client has claimed it. A
    client also records what its own tasks run with, because others' claims must not change those.
    """

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        if not layout.kernels:
            raise InputError(
                f"'{self.kind}' divides the hidden layers among the tasks, and this model trains "
                "none. Use a model with hidden layers, or 'lora'.",
                "model",
            )
        if len(layout.catalog.tasks) > MOST_TASKS:
            raise InputError(f"'{self.kind}' has room for {MOST_TASKS} tasks", "tasks.count")
        return notes

    def places(self, kernel: Tensor) -> tuple[int, ...]:
        """The shape of what can be claimed in a kernel: by default its units."""
        return (len(kernel),)

    def claims(self, client: Client) -> Tensors:
        """By kernel, the places that the task which ends has used."""
        raise NotImplementedError

    def added_tensors(self, layout: Layout) -> Tensors:
        initial = layout.initial()
        return super().added_tensors(layout) | {
            f"{kernel}:owner": torch.zeros(self.places(initial[kernel]), dtype=torch.uint8)
            for kernel in layout.kernels
        }

    def taken(self, client: Client) -> Tensors:
        """By kernel, the places of the tasks that have ended."""
        used: Tensors = client.state.get("used", {})
        return {
            kernel: _earlier(client, kernel, client.position)
            | (used[kernel] > 0 if used else False)
            for kernel in client.layout.kernels
        }

    def finish(self, client: Client) -> Client:
        owners = {
            f"{kernel}:owner": torch.where(
                _earlier(client, kernel, client.position),
                client.weights[f"{kernel}:owner"],
                claim.to(torch.uint8) * (client.position + 1),
            )
            for kernel, claim in self.claims(client).items()
        }
        return client.with_weights(owners)

    def end_task(self, client: Client) -> Client:
        client, now = super().end_task(client), client.position + 1
        used = dict(client.state.get("used", {}))
        for kernel in client.layout.kernels:
            new = _earlier(client, kernel, now).to(torch.uint8) * now
            used[kernel] = used[kernel].where(used[kernel] > 0, new) if kernel in used else new
        return client.remember(used=used)

    def keep(self, client: Client) -> Tensors:
        return {name: client.weights[name] for name in beside(client.layout, client.layout.kernels)}

    def frozen(self, client: Client) -> Frozen:
        if not client.state:
            return {}
        return self.entries(client, self.taken(client))

    def entries(self, client: Client, taken: Tensors) -> Frozen:
        """The entries that `taken` places depend on: by default all that lead into a unit."""
        return {
            kernel: units.view(-1, *[1] * (client.weights[kernel].ndim - 1))
            for kernel, units in taken.items()
        }


def set_up_for(weights: Tensors) -> int:
    return int(weights[POSITION])


def beside(layout: Layout, names: tuple[str, ...] = ()) -> list[str]:
    """The model's own tensors that training changes, without `names`."""
    changing = (*layout.trainable, *layout.buffers)
    return [name for name in changing if name not in names and name not in layout.added]


def _earlier(client: Client, kernel: str, position: int) -> Tensor:
    owner = client.weights[f"{kernel}:owner"]
    return (owner > 0) & (owner <= position)
