"""Going on from a checkpoint under a scenario that adds tasks, rounds or clients, and no more."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.scenario import portable
from fedcl.server.checkpoint import Checkpoint
from fedcl.server.plan import Plan
from fedcl.server.standing import Register

# What these keys do to tasks, clients and rounds is checked on its results.
_MAY_GROW = (
    "tasks.count", "tasks.per_client", "tasks.order", "data.names", "clients.count", "clients.join",
    "clients.leave", "schedule.rounds_per_task", "schedule.boundaries.rounds",
)  # fmt: skip
_PER_CLIENT = ("network.", "clients.compute.")


def continued(saved: Checkpoint, plan: Plan, extend: bool) -> Checkpoint:
    """`saved`, fitted to `plan`. Raises InputError unless the plan is the same or only adds."""
    changed = list(_differences(saved.scenario, portable(plan.filled)))
    same_data = saved.catalog.record["fingerprint"] == plan.catalog.record["fingerprint"]
    if not (same_data or (extend and _data_grew(saved, plan, changed))):
        old, new = saved.catalog.record["files"], plan.catalog.record["files"]
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        raise InputError(f"the data has changed since the checkpoint: {', '.join(names)}", "data")
    if same_data and not changed:
        return saved
    for key, old, new in changed:
        longer = key.startswith(_PER_CLIENT) and isinstance(old, list) and isinstance(new, list)
        if key not in _MAY_GROW and not (longer and new[: len(old)] == old):
            _refuse(f"was {old!r} and is now {new!r}", key)
    if not saved.finished:
        raise InputError("only a finished run can be extended. Resume it as it is first.")
    _check_streams(saved, plan)
    register = _register(saved, plan)
    grown = _grown_outputs(saved, plan)
    standing = replace(_pad(saved.standing, grown), register=register)
    return replace(saved, standing=standing, clients=_pad(saved.clients, grown), finished=False)


def _refuse(what: str, key: str) -> NoReturn:
    raise InputError(f"{what}, but an extension may only add tasks, rounds or clients", key)


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:  # a key that a later release added has its default, as it had then
            yield from _differences(old[name], new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new


def _data_grew(saved: Checkpoint, plan: Plan, changed: list[tuple[str, Any, Any]]) -> bool:
    """Whether the files that were there are as they were."""
    old, new = saved.catalog.record["files"], plan.catalog.record["files"]
    return bool(changed) and all(new.get(name) == digest for name, digest in old.items())


def _check_streams(saved: Checkpoint, plan: Plan) -> None:
    old, new = saved.catalog, plan.catalog
    if new.tasks[: len(old.tasks)] != old.tasks or new.input_shape != old.input_shape:
        _refuse("the tasks that have been learned would change", "tasks")
    if new.output_names[: old.outputs] != old.output_names:
        _refuse("the model's outputs would stand for other labels", "tasks")
    if plan.roster.names[: len(saved.roster.names)] != saved.roster.names:
        _refuse("some of the clients would be gone", "clients.count")
    for name, had, has in zip(
        plan.roster.names, saved.roster.orders, plan.roster.orders, strict=False
    ):
        if has[: len(had)] != had:
            _refuse(
                f"client {name} has had the tasks {list(had)} and would have {list(has)}", "tasks"
            )


def _register(saved: Checkpoint, plan: Plan) -> Register:
    old, timeline = saved.standing.register, plan.timeline
    known, positions = saved.ends.shape
    last = np.array([len(order) - 1 for order in saved.roster.orders])[:, None]
    ends, before = timeline.ends[:known, :positions], np.arange(positions) < last
    if ((ends != saved.ends) & before).any() or (ends < saved.ends).any():
        raise InputError(
            "this would change rounds that have been run. Only each client's last task can be made "
            "longer: give a list with a number for each task.",
            "schedule.rounds_per_task",
        )
    register = Register.blank(plan.clients)
    for field in fields(Register):
        getattr(register, field.name)[:known] = getattr(old, field.name)
    # A client that finished early takes up its next task from its beginning.
    register.clock[:known] = np.minimum(old.clock, saved.ends[:, -1])
    others_go_on = (register.clock[:known] < timeline.ends[:known, -1]).any()
    if others_go_on and not timeline.own_clock:
        register.clock[known:] = register.clock[:known].max()
    register.stage = timeline.finished(register.clock)
    if (register.stage == timeline.tasks).all():
        raise InputError("the extension adds no task, round or client to train")
    return register


def _grown_outputs(saved: Checkpoint, plan: Plan) -> dict[str, tuple[int, int]]:
    """The tensors that gain rows with new outputs, with their rows before and after."""
    old, new, layout = saved.catalog.outputs, plan.catalog.outputs, plan.layout
    if old == new or not layout.model.objective.supervised:
        return {}
    was = layout.model.build(plan.catalog.input_shape, old).state_dict()
    grown = {n: t for n, t in layout.initial().items() if n in was and t.shape != was[n].shape}
    fits = all(t.shape == (new, *was[name].shape[1:]) for name, t in grown.items())
    if not fits or saved.clients.get("spilled"):
        raise InputError(f"this run's models cannot grow from {old} outputs to {new}", "tasks")
    return dict.fromkeys(grown, (old, new))


def _pad(node: Any, grown: dict[str, tuple[int, int]], name: object = None) -> Any:
    """New outputs start at 0, in the weights and in all else that is kept under their names."""
    if not grown:
        return node
    if isinstance(node, Tensor) and name in grown:
        old, new = grown[str(name)]
        if node.shape[:1] == (old,):
            padded = node.new_zeros(new, *node.shape[1:])
            padded[:old] = node
            return padded
    if isinstance(node, dict):
        return {key: _pad(value, grown, key) for key, value in node.items()}
    if isinstance(node, list):
        return [_pad(value, grown) for value in node]
    if is_dataclass(node) and not isinstance(node, type):
        return replace(node, **{f.name: _pad(getattr(node, f.name), grown) for f in fields(node)})
    return node
