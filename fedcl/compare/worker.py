"""One run of a comparison, and the process that does one after another."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError, RunError


@dataclass(frozen=True)
class Order:
    """All that a run needs, in plain values that can go to any process."""

    scenario: dict[str, Any]
    folder: str
    resume: bool
    device: str
    cohort: int | None
    common: bool = False
    """Whether the finished run's models are to be scored on common rows."""


class _Silent:
    """Runs side by side cannot share a progress bar, and their notes are in their summaries."""

    def begin(self, rounds: int, done: int) -> None: ...
    def round(self, number: int, train_loss: float | None, score: float | None) -> None: ...
    def note(self, text: str) -> None: ...


def perform(order: Order) -> str | None:
    """Run to the end. The answer is what went wrong, or None."""
    from fedcl.compare.common_rows import write_common
    from fedcl.runner.simulation import launch, resume
    from fedcl.scenario import load_scenario
    from fedcl.server.loop import is_finished

    folder = Path(order.folder)
    try:
        scenario = load_scenario(order.scenario)
        if not order.resume:
            launch(scenario, folder, device=order.device, cohort=order.cohort, watch=_Silent())
        elif not is_finished(folder):
            resume(folder, device=order.device, cohort=order.cohort, watch=_Silent())
        if order.common:
            write_common(folder, scenario, order.device, order.cohort)
    except (InputError, RunError) as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None


def serve(pipe: Connection, threads: int) -> None:
    """A worker's life: answer each order until the pipe closes."""
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        # The parent passes Ctrl-C on. A second one from the terminal would cut a checkpoint short.
        if sys.platform != "win32":
            os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        import torch

        torch.set_num_threads(threads)
        while True:
            order = Order(**json.loads(pipe.recv_bytes()))
            pipe.send_bytes(json.dumps(perform(order)).encode())
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
