"""Performs one run of a comparison, in this process or in a worker process."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError, RunError
from fedcl.core.machine import claim_process, importing_for_good


@dataclass(frozen=True)
class RunRequest:
    """All that is needed to perform a run, in plain values that can be sent to any process."""

    scenario: dict[str, Any]
    folder: str
    resume: bool
    device: str
    cohort: int | None
    common: bool = False
    """Whether the finished run's models are to be scored on common rows."""


class _Silent:
    """A `Watcher` that shows nothing, because parallel runs cannot share a progress bar."""

    def begin(self, rounds: int, done: int) -> None: ...
    def round(self, number: int, train_loss: float | None, score: float | None) -> None: ...
    def note(self, text: str) -> None: ...


def perform(request: RunRequest) -> str | None:
    """Start or resume the run, and take it to its end. Returns what went wrong, or None."""
    from fedcl.comparing.common_rows import FILE, score_on_common_rows
    from fedcl.results import RunFolder
    from fedcl.runner.simulation import launch, relaunch
    from fedcl.scenario import load_scenario
    from fedcl.scenario.own_code import names_in_memory
    from fedcl.server.loop import is_finished

    folder = Path(request.folder)
    try:
        scenario = load_scenario(request.scenario)
        if not request.resume:
            launch(scenario, folder, device=request.device, cohort=request.cohort, watch=_Silent())
        elif not is_finished(folder):
            # The data is the same by its hash, but may be another object than when the run began.
            data = scenario.data if names_in_memory(scenario) else None
            relaunch(folder, _Silent(), data=data, device=request.device, cohort=request.cohort)
        if request.common:
            try:
                found = score_on_common_rows(folder, scenario, request.device, request.cohort)
            except Exception as error:  # The run still counts as finished, but is not ranked.
                found = {"error": describe_failure(error)}
            RunFolder(folder).write_json(FILE, found)
    except (Exception, SystemExit) as error:
        return describe_failure(error)
    return None


def describe_failure(error: BaseException) -> str:
    """The reason for a table: fedcl's own message, or the type and text of any other error."""
    is_ours = isinstance(error, InputError | RunError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def serve(pipe: Connection, threads: int) -> None:
    """The main function of a worker process: perform each request until the pipe closes."""
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        # The parent passes Ctrl-C on. A second one from the terminal would cut a checkpoint short.
        if sys.platform != "win32":
            os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        claim_process()
        with importing_for_good():
            import torch

            import_module("fedcl.runner.simulation")

        torch.set_num_threads(threads)
        while True:
            request = RunRequest(**json.loads(pipe.recv_bytes()))
            pipe.send_bytes(json.dumps(perform(request)).encode())
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
