"""An actor for each share of the clients. One that dies is replaced, and asked again."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedcl.core.errors import RunError
from fedcl.runtimes.ray.actor import Actor
from fedcl.runtimes.ray.session import Session

ATTEMPTS = 4
"""Work that kills this many workers in a row would kill any."""
LOOK_S = 5.0
SLOW_START_S = 120.0


@dataclass(eq=False)
class _Member:
    handle: Any
    hired_at: float
    has_answered: bool = False


class ActorPool:
    def __init__(
        self, session: Session, shares: int, gpus: float, config: str, note: Callable[[str], None]
    ) -> None:
        self.session, self.gpus, self.config, self.note = session, gpus, config, note
        self.ray, self.deaths = session.ray, 0
        self._class = self.ray.remote(num_cpus=session.options.cpus, num_gpus=gpus)(Actor)
        self._members = [self._hire() for _ in range(shares)]
        self._told_of_wait = False

    def ask(self, verb: str, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        """By share, all at once."""
        answers: dict[int, bytes] = {}
        calls: dict[Any, tuple[int, _Member]] = {}
        attempts: Counter[int] = Counter()

        def send(share: int) -> None:
            attempts[share] += 1
            member = self._members[share]
            calls[member.handle.answer.remote(verb, requests[share])] = share, member

        for share in requests:
            send(share)
        while calls:
            ready, _ = self.ray.wait(list(calls), timeout=LOOK_S)
            if not ready:
                self._look_after_newcomers([member for _, member in calls.values()])
                continue
            share, member = calls.pop(ready[0])
            try:
                answers[share], member.has_answered = self.ray.get(ready[0]), True
            except self.ray.exceptions.RayError as error:
                if attempts[share] == ATTEMPTS:
                    raise RunError(
                        f"{ATTEMPTS} Ray workers in a row died on the same work. If memory ran "
                        f"out, lower --ray-workers or --cohort. Ray says: {error}"
                    ) from None
                self._replace(member)
                send(share)
        return answers

    def dismiss(self) -> None:
        for member in set(self._members):
            self.ray.kill(member.handle)

    def _hire(self) -> _Member:
        return _Member(self._class.remote(self.config), time.monotonic())

    def _replace(self, dead: _Member) -> None:
        if dead not in self._members:  # it had several shares, and another call told us first
            return
        self.ray.kill(dead.handle)  # it may only have been out of reach
        self.deaths += 1
        load = Counter(member for member in self._members if member is not dead)
        if len(load) < self.session.room(self.gpus):
            heir = self._hire()
            self.note("A Ray worker died. A new one is redoing its work.")
        elif load:
            heir = min(load, key=load.__getitem__)
            self.note("A Ray worker died, and there is no room for a new one. Another takes over.")
        else:
            raise RunError("no node of the Ray cluster has room for a worker any more")
        self._members = [heir if member is dead else member for member in self._members]

    def _look_after_newcomers(self, awaited: list[_Member]) -> None:
        """Ray waits for ever, in silence, for a place for an actor."""
        new = [member for member in awaited if not member.has_answered]
        if new and len(set(self._members)) > self.session.room(self.gpus):
            self.ray.kill(max(new, key=lambda member: member.hired_at).handle)
        elif not self._told_of_wait and any(
            time.monotonic() - member.hired_at > SLOW_START_S for member in new
        ):
            self._told_of_wait = True
            self.note("Still waiting for a Ray worker. Other jobs may be using the cluster.")
