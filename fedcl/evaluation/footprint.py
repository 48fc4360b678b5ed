"""The sizes of what a client holds: its model, its methods' state and its stored examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedcl.client.round import ClientRound
from fedcl.client.state import ClientState
from fedcl.core.tensors import TaskRecord, map_tensors, nbytes, tensors_in
from fedcl.training.context import TrainingContext


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The sizes of a client's model, of its methods' state, and of its stored examples."""

    parameters: int
    model_bytes: int
    state_bytes: int
    memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class _TaskModel:
    """What the model of one task takes from the methods' state, beyond what earlier tasks take."""

    parameters: int
    nbytes: int
    unused: frozenset[str]
    """The client's weights that it replaces without reading them."""


def footprint(context: TrainingContext, client: int, state: ClientState) -> Footprint:
    """What a client holds. A tensor counts once for each name that it is kept under.

    Whether two names share their storage depends on the cohort and the runtime, and sizes must not.
    """
    layout = context.layout
    weights = {n: t for n, t in (layout.initial() | state.weights).items() if n not in layout.fixed}
    tasks = []
    if context.capabilities.has_task_weights:
        tasks = list(_task_models(ClientRound(context, client, state)))
        unused = set(weights).intersection(*{task.unused for task in tasks})
        weights = {name: value for name, value in weights.items() if name not in unused}
    parameters = _values(t for name, t in weights.items() if name not in layout.buffers)
    task_bytes = sum(task.nbytes for task in tasks)
    memory = nbytes([method_state.get("memory") for method_state in state.methods])
    return Footprint(
        parameters=parameters + sum(task.parameters for task in tasks),
        model_bytes=nbytes(weights) + task_bytes,
        state_bytes=nbytes(state.methods) - memory - task_bytes,
        memory_bytes=memory,
    )


def _task_models(client_round: ClientRound) -> Iterator[_TaskModel]:
    """Each task's model, found by watching `task_weights` at work, so a method declares nothing.

    A task that has a `TaskRecord` is watched only once.
    """
    records: list[TaskRecord] = []
    if len(client_round.context.capabilities.having["task_weights"]) == 1:
        tensors_in(client_round.states, records)
    by_position = {record.position: record for record in records}
    # Each name gets a tensor object of its own, so that a read tells which name was meant.
    weights = client_round.weights = map_tensors(Tensor.detach, client_round.weights)
    states = client_round.states = map_tensors(
        Tensor.detach, client_round.states, keep=lambda record: record.measured is not None
    )
    uncounted = {id(tensor): tensor for tensor in tensors_in(states, records=[])}
    for example in tensors_in([method_state.get("memory") for method_state in states]):
        del uncounted[id(example)]
    for position in range(client_round.position + 1):
        record = by_position.get(position)
        if record is not None and record.measured is not None:
            yield record.measured
            continue
        with _Reads() as reads:
            replaced = client_round.task_weights(position) or {}
            reads.note(replaced)
        taken = [uncounted.pop(key) for key in reads.seen if key in uncounted]
        model = _TaskModel(
            parameters=_values(taken),
            nbytes=nbytes(taken),
            unused=frozenset(name for name in replaced if id(weights.get(name)) not in reads.seen),
        )
        if record is not None:
            record.measured = model
        yield model


def _values(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())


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
