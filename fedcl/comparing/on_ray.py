"""A comparison's runs as Ray tasks. Each is an ordinary local run on the node that gets it."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fedcl.comparing.executor import GRACE_S, OnDone
from fedcl.comparing.worker import RunRequest, perform
from fedcl.core.machine import claim_process
from fedcl.runtimes.ray import RayOptions, connect
from fedcl.runtimes.ray.session import adopt

RETRIES = 2
"""How often a run whose worker died is resumed."""


def run_on_ray(
    requests: Sequence[RunRequest], done: OnDone, options: RayOptions, note: Callable[[str], None]
) -> None:
    """Perform each run as a Ray task. With `options` and `note` bound, it is a `RunExecutor`."""
    if not requests:
        return
    with connect(options) as session:
        ray = session.ray
        waiting = deque(requests)
        workers, gpus = session.size_pool(len(requests), on_gpu=False, note=note)
        task = ray.remote(num_cpus=options.cpus, num_gpus=gpus, max_retries=RETRIES)(_perform)
        busy: dict[Any, RunRequest] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < workers:
                    request = waiting.popleft()
                    placed = asdict(replace(request, device="cuda" if gpus else "cpu"))
                    text = json.dumps([placed, session.environment, options.threads])
                    busy[task.remote(text)] = request
                (call,), _ = ray.wait(list(busy))
                try:
                    error = ray.get(call)
                except ray.exceptions.RayError as death:
                    error = f"its Ray worker died: {str(death).strip().splitlines()[0]}"
                done(busy.pop(call), error)
        finally:
            for call in busy:
                ray.cancel(call)  # which the run takes as Ctrl-C, and saves itself
            if busy:
                ray.wait(list(busy), num_returns=len(busy), timeout=GRACE_S)


def _perform(text: str) -> str | None:
    values, surroundings, threads = json.loads(text)
    request = RunRequest(**values)
    folder = Path(request.folder)
    if not folder.parent.is_dir():
        return f"its node has no {folder.parent}. Choose an --out that every node shares."
    adopt(surroundings)
    claim_process()
    torch.set_num_threads(threads)
    # This may be Ray's second try, after a worker that had begun the run.
    return perform(replace(request, resume=(folder / "scenario.yaml").exists()))
