"""How long each task of a Flower app lasts, as its calls of `start` say."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from fedcl.core.errors import InputError

ROUNDS_PER_TASK = "rounds-per-task"
POSITION = "position"
OPEN = 1_000_000
"""Stands for the length of a task that lasts one call, where a wrapper does not tell how long."""


@dataclass(frozen=True)
class Call:
    """What is known, before a round, of the call of `start` that it belongs to."""

    opens: bool
    """Whether this is the call's first round."""
    rounds: int | None
    """The rounds that the call has left, this one included. A wrapper's loop does not tell."""
    length: int | None
    """Its `rounds-per-task`."""
    position: int | None
    """The task that it asks for."""

    @classmethod
    def of(cls, config: Mapping[str, Any], opens: bool, rounds: int | None) -> "Call":
        """The call with this `train_config`."""
        length = setting(config, ROUNDS_PER_TASK, 1)
        return cls(opens, rounds, length, setting(config, POSITION, 0))


@dataclass(frozen=True)
class TaskPlan:
    """The rounds of each task, and how many of them are over."""

    lengths: tuple[int, ...] = ()
    clock: int = 0

    @property
    def position(self) -> int:
        """The task of the next round."""
        return sum(end <= self.clock for end in accumulate(self.lengths))

    @property
    def is_open(self) -> bool:
        """Whether the length of some task is not known."""
        return any(length >= OPEN for length in self.lengths)

    def fitted(self, call: Call, tasks: int | None) -> "TaskPlan":
        """The plan for a round of this call, where clients have so many `tasks`, if they say.

        A task lasts `rounds-per-task` rounds, or else one call. Rounds that come after the last
        task go on with that one.
        """
        asked = call.position if call.opens or not call.length else None
        has_rounds = self.clock < sum(self.lengths) and len(self.lengths) >= (tasks or 0)
        if not call.opens and has_rounds and asked in (None, self.position):
            return self
        past = list(self.lengths[: self.position])
        done = self.clock - sum(past)
        if call.opens and done and self.lengths[self.position] >= OPEN:
            past.append(done)
            done = 0
        if asked is not None:
            past, done = _gone_to(asked, past, done, tasks)
        if tasks and len(past) >= tasks:
            done = past.pop()
        usual = call.length or call.rounds or OPEN
        lengths = [*past, max(usual, done + 1) if call.length else done + usual]
        clock = sum(past) + done
        lengths += [usual] * ((tasks or 0) - len(lengths))
        while (short := clock + (call.rounds or 1) - sum(lengths)) > 0:
            if tasks:
                lengths[-1] += short
            else:
                lengths.append(usual)
        return TaskPlan(tuple(lengths), clock)


def _gone_to(asked: int, past: list[int], done: int, tasks: int | None) -> tuple[list[int], int]:
    """The lengths of the tasks before the one that is `asked` for, and its rounds so far."""
    latest = len(past) if done or not past else len(past) - 1
    if tasks and asked >= tasks:
        raise InputError(f"it counts from 0, and the nodes have {tasks} tasks", POSITION)
    if tasks and asked and not (past or done):
        raise InputError("start at task 0, and use one strategy object for all", POSITION)
    if asked < latest:
        raise InputError(f"the nodes have gone on to task {latest}", POSITION)
    if asked < len(past):
        return past[:-1], past[-1]
    if asked == len(past):
        return past, done
    return [*past, max(done, 1), *[1] * (asked - len(past) - 1)], 0


def setting(config: Mapping[str, Any], key: str, least: int) -> int | None:
    """A whole number in Flower's `train_config`, if it is there."""
    value = config.get(key, config.get(key.replace("-", "_")))
    if value is not None and (type(value) is not int or value < least):
        raise InputError(f"it must be a whole number of at least {least}, not {value!r}", key)
    return value
