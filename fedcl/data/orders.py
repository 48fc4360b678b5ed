"""The order in which each client meets the tasks."""

from typing import Any, Literal

import numpy as np

from fedcl.core.errors import InputError, suggest
from fedcl.core.randomness import generator

Orders = tuple[tuple[int, ...], ...]
Order = Literal["shared", "per-client"] | Orders


def check_order(given: Any) -> None:
    """Says in one sentence what is wrong with an `order`, where pydantic would list each option."""
    words = ("shared", "per-client")
    if isinstance(given, str):
        if given not in words:
            raise InputError(f"unknown order '{given}'. {suggest(given, words)}")
        return
    if not isinstance(given, list | tuple) or not all(isinstance(o, list | tuple) for o in given):
        raise InputError(
            "expected shared, per-client, or one list of task numbers for each client, "
            "such as [[0, 1], [1, 0]]",
        )
    for client, order in enumerate(given):
        if not order:
            raise InputError(f"client {client} has no tasks")
        if wrong := [task for task in order if type(task) is not int]:
            raise InputError(f"client {client} has {wrong[0]!r}, not a task number")
        if len(set(order)) < len(order):
            raise InputError(f"client {client} has a task twice: {list(order)}")


def draw_orders(
    order: Order, count: int, per_client: int | None, clients: int, seed: int
) -> Orders:
    """Whole orders are drawn and then cut short, so raising `per_client` only adds to them."""
    if per_client is not None and per_client > count:
        raise InputError(
            f"a client cannot have {per_client} tasks when there are {count}", "tasks.per_client"
        )
    if order == "shared":
        return (tuple(range(count))[:per_client],) * clients
    if order == "per-client":
        # One row of keys for each client in turn, so more clients leave earlier rows as they were.
        keys = generator(seed, "order").random((clients, count))
        return tuple(map(tuple, np.argsort(keys, axis=1)[:, :per_client].tolist()))
    if len(order) != clients:
        raise InputError(
            f"it lists the tasks of {len(order)} clients, and clients.count is {clients}",
            "tasks.order",
        )
    for client, tasks in enumerate(order):
        if wrong := [task for task in tasks if not 0 <= task < count]:
            raise InputError(
                f"client {client} has task {wrong[0]}, and tasks are numbered 0 to {count - 1}",
                "tasks.order",
            )
    return tuple(tasks[:per_client] for tasks in order)
