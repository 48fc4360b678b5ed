"""What a run's methods need and do. Shared code reads this record, and inspects no method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedcl.core.errors import InputError
from fedcl.methods.composition import Composing
from fedcl.methods.growth import Growing, out_of_bounds
from fedcl.methods.layout import Layout
from fedcl.methods.method import Learner, Method, hook_names
from fedcl.methods.passes import Forward
from fedcl.methods.server import Server
from fedcl.methods.strategy import BaseStrategy
from fedcl.methods.topology import Topology
from fedcl.network import WEIGHTS, Payload, dense

STEP_HOOKS = ("effective", "forward", "loss", "gradient", "after_step")
"""The hooks that run in every training step, once `recast` has settled its rows."""


@dataclass(eq=False)
class Sharing:
    """What a server must know of the methods that its clients run."""

    strategy: BaseStrategy
    shared: tuple[str, ...]
    """The tensors that the strategy may send."""
    personal: bool
    """Whether each client has a model of its own."""
    has_global: bool
    """Whether there is one model to score and save. Among peers it is the mean of theirs."""
    bounds: Mapping[str, tuple[int, ...]] | None
    """For a network that grows, every tensor that may be sent, with its largest shape."""

    @property
    def topology(self) -> Topology:
        """Whether uploads go to a server or to other clients."""
        return self.strategy.topology

    def fault(self, server: Server, payload: Payload) -> str | None:
        """What is wrong with the form of an upload, if anything."""
        if self.bounds is None or WEIGHTS not in payload or server.layout is None:
            return self.strategy.fault(server, payload)
        # The bounds say what shapes the weights may have, and the strategy checks all the rest.
        if found := out_of_bounds(payload[WEIGHTS], self.bounds, server.layout.dtype):
            return f"in its '{WEIGHTS}', {found}"
        return self.strategy.fault(replace(server, weights=dense(payload, WEIGHTS)), payload)


class Capabilities(Sharing):
    """The facts about a run's strategy and learners, worked out once before the first round.

    `layout` must already hold the tensors that the methods add.
    """

    def __init__(self, strategy: BaseStrategy, learner: Learner, layout: Layout) -> None:
        methods = self.methods = (strategy, *learner.parts)
        """The strategy, which is number 0, and then each learner."""
        self.having = {
            hook: [slot for slot, method in enumerate(methods) if method.overrides(hook)]
            for hook in hook_names()
        }
        """By hook, the numbers of the methods that have it. The others cost a round nothing."""
        self.hooks_steps = any(self.having[hook] for hook in ("recast", *STEP_HOOKS))
        """Whether any method takes part in a training step."""
        self.composed = {
            slot: method.composed
            for slot, method in enumerate(methods)
            if isinstance(method, Composing) and type(method).effective is Composing.effective
        }
        """For each method whose `effective` has a closed form, what gives that form's parts."""
        self.pools_rows = isinstance(strategy, Composing)
        """Whether the strategy may send several clients the same rows to mix into weights."""
        self.batchable = all(method.batchable for method in methods)
        """Whether several clients may train as one batch."""
        self.forward = next((methods[slot].forward for slot in self.having["forward"]), None)
        """How training computes the outputs, if not by the bare model."""
        self.predict = predictor(methods)
        """How scoring computes the outputs, if not by the bare model."""
        self.has_task_weights = bool(self.having["task_weights"])
        """Whether a task may be scored with tensors of its own."""
        self.needs_task_labels = any(method.needs_task_labels for method in methods)
        self.masks_past_classes = any(method.masks_past_classes for method in methods)

        private = {name for method in methods for name in method.private(layout)}
        has_private_model = bool(private) or any(map(keeps_own_model, methods))
        has_private_model |= any(part.personal for part in learner.parts)
        personal = strategy.personal or has_private_model
        grower = next((method for method in methods if isinstance(method, Growing)), None)
        tensors = (*layout.trainable, *layout.buffers)
        super().__init__(
            strategy=strategy,
            shared=tuple(name for name in tensors if name not in private),
            personal=personal,
            has_global=not personal or not (has_private_model or strategy.topology.has_server),
            bounds=grower.bounds(layout) if grower else None,
        )


def predictor(methods: Sequence[Method]) -> Forward | None:
    """The function that gives the outputs to score, if one of the methods has its own."""
    having = [
        method for hook in ("predict", "forward") for method in methods if method.overrides(hook)
    ]
    return having[0].predict if having else None


# What one method asks about another, before it agrees to run beside it.


def has(method: Method, *hooks: str) -> bool:
    """Whether it has any of these hooks."""
    return any(map(method.overrides, hooks))


def alters_network(method: Method) -> bool:
    """Whether the outputs in training are other than the bare model's for the trained weights."""
    return has(method, "effective", "forward")


def keeps_own_model(method: Method) -> bool:
    """Whether its hooks leave each client with a model of its own, even if all tensors travel."""
    return not method.common_model and has(method, "frozen", "forward", "predict")


def trains_own_way(method: Method) -> bool:
    """Whether it does more to a client's training than add a penalty."""
    return alters_network(method) or has(method, "loss", "gradient", "start_task", "end_task")


def require_task_labels(kind: str, layout: Layout) -> None:
    """For the `review` of a learner that scores each task with tensors of its own."""
    if layout.catalog.setting != "task" and len(layout.catalog.tasks) > 1:
        raise InputError(
            f"'{kind}' must be told a row's task. Use the setting 'task', or the learner "
            "'expert-gate'.",
            "tasks.setting",
        )
