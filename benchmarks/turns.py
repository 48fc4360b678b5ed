"""Times several runs round by round. Each has a process of its own, and they take turns.

A shared machine's speed drifts within minutes, so rounds that are compared are played close
together. While one run plays a round, the others wait and use no CPU.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch

Run = Callable[[Callable[[], None]], float]
"""Calls its argument before its first round and after every round, and returns its score."""


@dataclass
class Timing:
    rounds_s: list[float] = field(default_factory=list)
    score: float | None = None

    @property
    def round_s(self) -> float:
        """The fastest round, which others on the machine have disturbed least."""
        return min(self.rounds_s)


def take_turns(
    runs: Mapping[str, Run], stop_after: int | None = None, threads: int | None = None
) -> dict[str, Timing]:
    """Play the runs to their ends, or for `stop_after` rounds. `threads` limits each of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.contenders.ours", "torch._dynamo"])
    playing = {}
    timings = {name: Timing() for name in runs}
    for name, run in runs.items():
        here, there = context.Pipe()
        process = context.Process(target=_play, args=(run, there, stop_after, threads))
        process.start()
        there.close()
        playing[name] = process, here
    try:
        for _, pipe in playing.values():
            pipe.recv()  # It is ready for its first round.
        while playing:
            for name, (process, pipe) in list(playing.items()):
                pipe.send("go")
                kind, value = pipe.recv()
                if kind == "round":
                    timings[name].rounds_s.append(value)
                else:
                    timings[name].score = value
                    process.join()
                    del playing[name]
    finally:  # If one run has failed, the others would wait for their turns for ever.
        for process, _ in playing.values():
            process.kill()
    return timings


class _Stopped(BaseException):
    """A run has played the rounds that were asked for."""


def _play(run: Run, pipe: Connection, stop_after: int | None, threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    os.dup2(2, 1)  # What a peer prints stays out of the tables.
    starts: list[float] = []

    def tick() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        pipe.send(("round", time.perf_counter() - starts[-1]) if starts else "ready")
        pipe.recv()
        if len(starts) == stop_after:
            raise _Stopped
        starts.append(time.perf_counter())

    try:
        pipe.send(("score", run(tick)))
    except _Stopped:
        pipe.send(("score", None))
