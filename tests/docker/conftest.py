import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.docker.dockerfile import REPOSITORY


@pytest.fixture(scope="session")
def compose():
    """`docker compose config` in a folder, as a dict. It needs no Docker engine."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True, text=True)
            if "Docker Compose" in version.stdout:  # the retired version 1 writes docker-compose
                break
    else:
        pytest.skip("neither `docker compose` nor `docker-compose` is on PATH")
    ours = ("FEDCL_", "COMPOSE_", "OMP_")
    env = {key: value for key, value in os.environ.items() if not key.startswith(ours)}

    def config(folder, *options):
        asked = [*command, *options, "config", "--format", "json"]
        done = subprocess.run(asked, cwd=folder, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    config.command, config.env = command, env
    return config


@pytest.fixture
def checkout(tmp_path):
    """A copy of the deployment's files, without a developer's own settings, keys and results."""

    def private(folder, names):
        return names if Path(folder).name in ("certs", "data", "runs", "state") else [".env"]

    copy = tmp_path / "checkout"
    for name in ("server", "client", "flower-app"):
        shutil.copytree(REPOSITORY / name, copy / name, ignore=private)
    for file in REPOSITORY.glob("docker-compose*.yml"):
        shutil.copy(file, copy)
    return copy
