"""Parties as processes of their own."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

LONG_S = 900
"""Only a test that is failing waits this long."""

_IN_TURN = """
import json, sys
from fedcl.cli import main
print(json.dumps([main(command) for command in json.loads(sys.argv[1])]))
"""


class Process:
    def __init__(self, command, log: Path, env: dict[str, str]):
        self.log = log
        with log.open("wb") as file:
            self._own = subprocess.Popen(
                list(map(str, command)), cwd=log.parent, env=env, stdin=subprocess.DEVNULL,
                stdout=file, stderr=subprocess.STDOUT, start_new_session=True,
            )  # fmt: skip

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._own.poll() is None

    def wait(self) -> int:
        return self._own.wait(LONG_S)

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
        self._own.wait()


class Processes:
    def __init__(self, folder: Path):
        self.folder, self.started = folder, []
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        self.env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "COLUMNS": "500"}

    def start(self, *command, **env) -> Process:
        log = self.folder / f"process-{len(self.started)}.log"
        self.started.append(Process(command, log, self.env | {k: str(v) for k, v in env.items()}))
        return self.started[-1]

    def in_turn(self, commands) -> Process:
        """Several fedcl commands in one process, which so pays for its imports once."""
        words = json.dumps([list(map(str, command)) for command in commands])
        return self.start(sys.executable, "-u", "-c", _IN_TURN, words)

    def until(self, condition, *needed: Process) -> None:
        deadline = time.monotonic() + LONG_S
        while not condition():
            for process in needed:
                assert process.running or condition(), process.output
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    def close(self) -> None:
        for process in self.started:
            process.kill()
            print(f"--- {process.log.name}\n{process.output[-3000:]}")  # shown if the test failed
