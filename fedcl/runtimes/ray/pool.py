"""An actor for each share of the clients. One that dies is replaced, and asked again."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedcl.core.errors import RunError
from fedcl.runtimes.ray.actor import Actor
from fedcl.runtimes.ray.session import RaySession

ATTEMPTS = 4
"""Work that kills this many workers in a row would kill any."""
LOOK_S = 5.0
SLOW_START_S = 120.0


@dataclass(eq=False)
class _PooledActor:
    """A Ray actor's handle, and what is known of its start."""

    handle: Any
    started_at: float
    has_answered: bool = False


class ActorPool:
    """Keeps an actor for each share of the clients, and replaces those that die."""

    def __init__(
        self,
        session: RaySession,
        shares: int,
        gpus: float,
        config: str,
        note: Callable[[str], None],
    ) -> None:
        self.session = session
        self.gpus = gpus
        self.config = config
        self.note = note
        self.ray = session.ray
        self.deaths = 0
        self._class = self.ray.remote(num_cpus=session.options.cpus, num_gpus=gpus)(Actor)
        self._actors = [self._start_actor() for _ in range(shares)]
        self._told_of_wait = False

    def ask(self, operation: str, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        """Send each share's request to its actor, all at once. Returns the answers by share."""
        answers: dict[int, bytes] = {}
        calls: dict[Any, tuple[int, _PooledActor]] = {}
        attempts: Counter[int] = Counter()

        def send(share: int) -> None:
            attempts[share] += 1
            actor = self._actors[share]
            calls[actor.handle.answer.remote(operation, requests[share])] = share, actor

        for share in requests:
            send(share)
        while calls:
            ready, _ = self.ray.wait(list(calls), timeout=LOOK_S)
            if not ready:
                self._check_unstarted([actor for _, actor in calls.values()])
                continue
            share, actor = calls.pop(ready[0])
            try:
                answers[share] = self.ray.get(ready[0])
                actor.has_answered = True
            except self.ray.exceptions.RayError as error:
                if attempts[share] == ATTEMPTS:
                    raise RunError(
                        f"{ATTEMPTS} Ray workers in a row died on the same work. If memory ran "
                        f"out, lower --ray-workers or --cohort. Ray says: {error}"
                    ) from None
                self._replace(actor)
                send(share)
        return answers

    def close(self) -> None:
        """Stop every actor."""
        for actor in set(self._actors):
            self.ray.kill(actor.handle)

    def _start_actor(self) -> _PooledActor:
        return _PooledActor(self._class.remote(self.config), time.monotonic())

    def _replace(self, dead: _PooledActor) -> None:
        if dead not in self._actors:  # it had several shares, and another call told us first
            return
        self.ray.kill(dead.handle)  # it may only have been out of reach
        self.deaths += 1
        load = Counter(actor for actor in self._actors if actor is not dead)
        if len(load) < self.session.capacity(self.gpus):
            successor = self._start_actor()
            self.note("A Ray worker died. A new one is redoing its work.")
        elif load:
            successor = min(load, key=load.__getitem__)
            self.note("A Ray worker died, and there is no room for a new one. Another takes over.")
        else:
            raise RunError("no node of the Ray cluster has room for a worker any more")
        self._actors = [successor if actor is dead else actor for actor in self._actors]

    def _check_unstarted(self, awaited: list[_PooledActor]) -> None:
        """Give up on an actor that no longer fits. Ray would wait for ever for a place for it."""
        new = [actor for actor in awaited if not actor.has_answered]
        if new and len(set(self._actors)) > self.session.capacity(self.gpus):
            self.ray.kill(max(new, key=lambda actor: actor.started_at).handle)
        elif not self._told_of_wait and any(
            time.monotonic() - actor.started_at > SLOW_START_S for actor in new
        ):
            self._told_of_wait = True
            self.note("Still waiting for a Ray worker. Other jobs may be using the cluster.")
