"""Counts that no real run reaches, and that would hang or exhaust the machine if tried."""

from collections.abc import Iterator
from typing import Any

from fedcl.core.errors import InputError

MOST_CLIENTS = 1_000_000
MOST_STREAM_TASKS = 20_000_000
"""Clients times tasks. Each pair has entries in several tables."""
MOST_ROUNDS = 10_000_000
MOST_EPOCHS = 100_000
MOST_STEPS = 10_000_000
_LARGEST = 10**15
"""Sums and products of a few such numbers still fit the 64 bits of NumPy and torch."""
_LARGEST_SEED = 2**128


def check_limits(values: dict[str, Any]) -> None:
    """Raise InputError if a number in `values`, a whole dumped scenario, is beyond its limit."""
    for key, number in _whole_numbers(values, ""):
        if abs(number) > (_LARGEST_SEED if key == "seed" else _LARGEST):
            raise InputError("this number is too large", key)

    tasks = values["tasks"]["per_client"] or values["tasks"]["count"] or 1
    each = values["schedule"]["rounds_per_task"]
    rounds = sum(each) if isinstance(each, list) else each * tasks
    pairs = (values["clients"]["count"] or 1) * (values["tasks"]["count"] or 1)
    for key, count, what, most in [
        ("clients.count", pairs, "pairs of a client and a task", MOST_STREAM_TASKS),
        ("schedule.rounds_per_task", rounds, "rounds", MOST_ROUNDS),
        ("training.epochs", values["training"]["epochs"], "epochs a round", MOST_EPOCHS),
        ("training.steps", values["training"]["steps"], "steps a round", MOST_STEPS),
    ]:
        if (count or 0) > most:
            raise InputError(f"this makes {count:,} {what}, and the limit is {most:,}", key)


def _whole_numbers(node: Any, key: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, int):
        yield key, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _whole_numbers(child, f"{key}.{name}".lstrip("."))
