"""Parties as processes of their own."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

LONG_S = 300
"""Only a test that is failing waits this long."""

# Importing torch and Flower takes seconds, so it is done once, in a process that is then forked.
# torch survives that only on Linux.
_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    _CONTEXT.set_forkserver_preload([f"{__package__}.warm", f"{__package__}.hospitals"])


def script(name, *arguments):
    """What the installed command of this name does."""
    (entry,) = entry_points(group="console_scripts", name=name)
    sys.argv = [name, *map(str, arguments)]
    sys.exit(entry.load()())


def hurried(*command):
    """A SuperNode sleeps for 3 s whenever it finds no message, and has no option for that."""
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.5))
    script(*command)


def cold(*command):
    """The installed command itself, with its own imports."""
    sys.exit(subprocess.call(list(map(str, command))))


def in_turn(*commands):
    from fedcl.cli import main

    print(json.dumps([main(list(map(str, command))) for command in commands]))


def _live(work, arguments, log, env):
    import torch

    if os.name == "posix":
        os.setsid()
    os.chdir(log.parent)
    os.environ.update(env)
    torch.set_num_threads(1)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    work(*arguments)


class Process:
    def __init__(self, work, arguments, log: Path, env: dict[str, str]):
        self.log = log
        log.touch()
        self._own = _CONTEXT.Process(target=_live, args=(work, arguments, log, env))
        self._own.start()

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._own.is_alive()

    @property
    def pid(self) -> int:
        return self._own.pid

    def wait(self) -> int | None:
        self._own.join(LONG_S)
        return self._own.exitcode

    def exits(self) -> list[int]:
        """Of a process from `Processes.in_turn`, each command's exit status."""
        assert self.wait() == 0, self.output
        return json.loads(self.output.splitlines()[-1])

    def terminate(self) -> None:
        self._own.terminate()

    def kill(self) -> None:
        """With its children: Flower's programs start some."""
        if self.running and os.name == "posix":
            with suppress(ProcessLookupError):
                os.killpg(self._own.pid, signal.SIGKILL)
        self._own.kill()
        self._own.join()


class Processes:
    def __init__(self, folder: Path):
        self.folder, self.started = folder, []
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        self.env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "COLUMNS": "500"}

    def start(self, *command, how=script, **env) -> Process:
        log = self.folder / f"process-{len(self.started)}.log"
        env = self.env | {name: str(value) for name, value in env.items()}
        self.started.append(Process(how, command, log, env))
        return self.started[-1]

    def in_turn(self, commands) -> Process:
        """Several fedcl commands, one after the other."""
        return self.start(*commands, how=in_turn)

    def until(self, condition, *needed: Process) -> None:
        deadline = time.monotonic() + LONG_S
        while not condition():
            for process in needed:
                assert process.running or condition(), process.output
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    def close(self, show_logs=True) -> None:
        started, self.started = self.started, []
        for process in started:
            process.kill()
            if show_logs:  # pytest shows them only if the test has failed.
                print(f"--- {process.log.name}\n{process.output[-3000:]}")
