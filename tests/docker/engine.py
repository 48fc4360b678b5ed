"""Runs a compose project's services as processes on loopback, in place of a Docker engine.

A container is a folder with links to its own mounts. The paths and addresses in its command,
environment and health check are rewritten to that folder and to free ports. Nothing is isolated.
"""

import os
import re
import signal
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tests.docker import dockerfile

LONG_S = 600
"""Only a test that is failing waits this long."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Engine:
    def __init__(self, image, folder):
        self.image, self.folder = image, folder
        self.containers, self.ports = {}, defaultdict(free_port)

    def volume(self, name):
        return self.folder / "volumes" / name

    def start(self, project, name, command=None):
        """Start a service after those that it depends on, unless it has been started."""
        if name in self.containers:
            return self.containers[name]
        service = project["services"][name]
        needs = service.get("depends_on", {})
        for other, need in needs.items():
            self.start(project, other)
            if need["condition"] == "service_completed_successfully":
                self.containers[other].finish()
        for other, need in needs.items():
            if need["condition"] == "service_healthy":
                self.containers[other].await_health()
        container = self.containers[name] = Container(self, project, name)
        container.start(service["entrypoint"] + (command or service["command"]))
        return container

    def down(self):
        while self.containers:
            self.containers.popitem()[1].kill()


class Container:
    def __init__(self, engine, project, name):
        self.engine, self.project, self.name = engine, project, name
        self.service = project["services"][name]
        self.root, self.process = engine.folder / "containers" / name, None
        self.log = self.root.with_suffix(".log")
        mounts = {mount["target"]: mount for mount in self.service.get("volumes", ())}
        self.folders = {*mounts, *dockerfile.owned_folders(), "/tmp"}
        if not self.root.exists():
            self.root.mkdir(parents=True)
            for target in self.folders:
                if target in mounts:
                    self.inside(target).symlink_to(self._source(mounts[target]))
                else:
                    self.inside(target).mkdir()
        for config in self.service.get("configs", ()):
            content = project["configs"][config["source"]]["content"]
            self.inside(config["target"]).write_text(self._localise(content))

    def inside(self, path):
        return self.root / path.lstrip("/")

    def start(self, command):
        with self.log.open("w") as log:
            self.process = self._spawn(command, log)

    def finish(self):
        assert self.process.wait(LONG_S) == 0, self.log.read_text()
        return self.log.read_text()

    def is_healthy(self):
        form, *command = self.service["healthcheck"]["test"]
        assert form == "CMD"
        return self._spawn(command, subprocess.DEVNULL).wait(LONG_S) == 0

    def await_health(self):
        deadline = time.monotonic() + LONG_S
        while not self.is_healthy():
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(3)

    def kill(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()  # so that Flower ends the processes that it started
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _spawn(self, command, log):
        given = dockerfile.environment("runtime") | self.service.get("environment", {})
        env = {key: self._localise(value) for key, value in given.items()}
        env["PATH"] = self.engine.image.path(given["PATH"])
        return subprocess.Popen(
            [self._localise(word) for word in command],
            cwd=self.inside(dockerfile.said("runtime", "WORKDIR")[-1]),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _source(self, mount):
        if mount["type"] == "bind":
            source = Path(mount["source"])
        else:
            self.engine.volume(mount["source"]).mkdir(parents=True, exist_ok=True)
            source = self.engine.volume(mount["source"]) / mount["volume"].get("subpath", "")
        assert source.is_dir(), f"Docker would refuse to mount {source} in {self.name}"
        return source

    def _localise(self, text):
        def address(found):
            host = self.name if found[1] in ("0.0.0.0", "127.0.0.1", "localhost") else found[1]
            return f"127.0.0.1:{self.engine.ports[host, found[2]]}"

        def path(found):
            assert found[0] in self.folders, f"{self.name} has no {found[0]}"
            return str(self.inside(found[0]))

        if text.startswith(dockerfile.VENV):
            return text
        text = re.sub(r"([\w.-]+):(\d{4})\b", address, text)
        text = re.sub(r"(?<=--port=)\d+", lambda n: str(self.engine.ports[self.name, n[0]]), text)
        return re.sub(r'(?:^|(?<=[="]))/\w+', path, text.replace("0.0.0.0", "127.0.0.1"))
