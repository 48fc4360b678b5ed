"""The sizes of what a client holds: its model, its methods' state, and its stored examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedcl.client.participant import ClientState, Methods, Participant
from fedcl.client.site import Site
from fedcl.core.tensors import map_tensors, nbytes, tensors_in


@dataclass(frozen=True)
class Footprint:
    parameters: int
    model_bytes: int
    state_bytes: int
    memory_bytes: int


def footprint(site: Site, methods: Methods, client: int, state: ClientState) -> Footprint:
    """A tensor counts once for each name that it is kept under. Whether two names share their
    storage depends on the cohort and the runtime, and sizes must not."""
    layout = site.layout
    weights = {n: t for n, t in (layout.initial() | state.weights).items() if n not in layout.fixed}
    per_task: list[Tensor] = []
    if any(method.overrides("task_weights") for method in methods):
        unused, per_task = _task_tensors(Participant(site, methods, client, state))
        weights = {name: value for name, value in weights.items() if name not in unused}
    trained = [*(t for name, t in weights.items() if name not in layout.buffers), *per_task]
    memory = nbytes([own["memory"] for own in state.methods if "memory" in own])
    return Footprint(
        sum(tensor.numel() for tensor in trained if tensor.is_floating_point()),
        sum(tensor.nbytes for tensor in (*weights.values(), *per_task)),
        nbytes(state.methods) - memory - nbytes(per_task),
        memory,
    )


def _task_tensors(participant: Participant) -> tuple[set[str], list[Tensor]]:
    """The weights that no task is scored with, and the tensors of methods' state that some task
    is. Both are found by watching `task_weights` at work, so a method declares nothing."""
    weights, states = map_tensors(Tensor.detach, (participant.weights, participant.states))
    participant.weights, participant.states = weights, states  # a new object under each name
    unused = set(weights)
    with _Reads() as reads:
        for position in range(participant.position + 1):
            own = participant.task_weights(position) or {}
            reads.note(own)
            unused &= own.keys()
    examples = {id(tensor) for tensor in tensors_in([own.get("memory") for own in states])}
    return (
        {name for name in unused if id(weights[name]) not in reads.seen},
        [t for t in tensors_in(states) if id(t) in reads.seen and id(t) not in examples],
    )


class _Reads(TorchFunctionMode):
    """Notes every tensor that torch is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def note(self, tree: Any) -> None:
        self.seen.update(map(id, tensors_in(tree)))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))
