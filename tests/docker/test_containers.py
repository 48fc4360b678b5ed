"""The image and the compose files on a real engine: `make test-docker`.

`FEDCL_TEST_IMAGE` names an image that is built already. Otherwise `docker build` makes one.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file

import fedcl
from tests.docker.dockerfile import REPOSITORY
from tests.sites.hospitals import COLUMNS, visits
from tests.sites.rig import free_port

# The time limit of a test leaves out the building of the image, which has a limit of its own.
pytestmark = [pytest.mark.docker, pytest.mark.timeout(func_only=True, timeout=900)]

LONG_S = 240
"""Only a test that is failing waits this long."""
CLIENTS = ["client-0", "client-1", "client-2"]
KEYS = "find / -path /proc -prune -o -path /opt -prune -o -name key.pem -print 2>/dev/null; true"
KILL = """
import os, pathlib
for file in pathlib.Path("/proc").glob("[0-9]*/stat"):
    if file.read_text().rpartition(")")[2].split()[1] == "1":
        os.kill(int(file.parent.name), 9)
"""
"""Kills the child of a container's init. After `docker kill` the engine would not restart it."""


def call(*command, check=True, timeout=LONG_S, **options) -> str:
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        **options,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip()


def until(condition):
    deadline = time.monotonic() + LONG_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


@pytest.fixture(scope="module")
def image():
    call("docker", "info")
    if not (name := os.environ.get("FEDCL_TEST_IMAGE")):
        name = "fedcl:test"
        call(
            "docker",
            "build",
            "-f",
            "docker/Dockerfile",
            "-t",
            name,
            ".",
            cwd=REPOSITORY,
            timeout=3600,
        )
    return name


class Project:
    """A compose project with a name of its own, whose services run the image under test."""

    def __init__(self, program, folder, image):
        self.folder, self.name = folder, f"fedcl-test-{secrets.token_hex(3)}"
        self.command = [*program.command, "--project-name", self.name]
        self.env = program.env | {"FEDCL_IMAGE": image}
        services = self("--profile", "*", "config", "--services").split()
        self.tags = [f"{self.name}-{service}" for service in services]
        for tag in self.tags:
            call("docker", "tag", image, tag)

    def __call__(self, *words, **options):
        return call(*self.command, *words, cwd=self.folder, env=self.env, **options)

    def container(self, service):
        return f"{self.name}-{service}-1"

    def inspect(self, service):
        return json.loads(call("docker", "inspect", self.container(service)))[0]

    def run_in(self, service, *command, **options):
        return call("docker", "exec", self.container(service), *command, **options)

    def finish(self, *services):
        for service in services:
            until(lambda s=service: self.inspect(s)["State"]["Status"] == "exited")
            assert self.inspect(service)["State"]["ExitCode"] == 0

    def close(self):
        print(self("--profile", "*", "logs", "--tail", "30", check=False))  # shown on failure
        self("--profile", "*", "down", "--volumes", "--timeout", "1", check=False)
        call("docker", "rmi", *self.tags, check=False)


@pytest.fixture
def project(compose, image):
    opened = []
    yield lambda folder: opened.append(Project(compose, folder, image)) or opened[-1]
    for own in opened:
        own.close()


def assert_matches_a_local_run(folder, scenario, out, overrides=(), tolerance=1e-4):
    fedcl.run(scenario, out=out, overrides=overrides, device="cpu")
    deployed, local = (load_file(run / "model.safetensors") for run in (folder, out))
    assert local
    torch.testing.assert_close(deployed, local, atol=tolerance, rtol=0)


def test_the_image_runs_the_quickstart_and_draws_its_figures(image):
    script = "fedcl run quickstart --out run && fedcl report run --figures svg && ls run/figures"
    shown = call("docker", "run", "--rm", "--network=none", "--entrypoint=sh", image, "-c", script)
    assert "report.html" in shown and ".svg" in shown


def test_the_image_has_the_encoders(image):
    script = "import transformers; print(transformers.AutoModel.__name__)"
    command = ["docker", "run", "--rm", "--network=none", "--entrypoint=python", image]
    assert call(*command, "-c", script) == "AutoModel"


def test_up_keeps_keys_apart_and_restarts_a_killed_client_and_server(project, checkout, tmp_path):
    scenario = checkout / "server/scenario/scenario.yaml"
    longer = scenario.read_text().replace("rounds_per_task: 10", "rounds_per_task: 200")
    steady = longer.replace("epochs: 2", "steps: 1, dtype: float64") + "checkpoint: {every: 25}\n"
    scenario.write_text(steady)
    up = project(checkout)
    up("up", "--detach", "--no-build")
    up("pause", "client-2")  # The run cannot begin without it.
    call("docker", "cp", f"{up.container('certs')}:/certs", tmp_path / "keys")
    assert len(list(tmp_path.glob("keys/**/key.pem"))) == 5

    def assert_holds_only(service, folder):
        assert up.run_in(service, "sh", "-c", KEYS).split() == ["/certs/key.pem"]
        key = (tmp_path / "keys" / folder / "key.pem").read_bytes()
        digest = up.run_in(service, "sha256sum", "/certs/key.pem").split()[0]
        assert digest == hashlib.sha256(key).hexdigest()

    assert_holds_only("server", "server")
    for n, service in enumerate(CLIENTS):
        if service == "client-2":
            up("unpause", service)
        assert_holds_only(service, f"clients/{n}")
    until(lambda: "round 26/400" in up("logs", "server"))
    call("docker", "pause", up.container("client-2"))  # which holds the run where it is

    health = up.inspect("server")["Config"]["Healthcheck"]["Test"][1:]
    assert "certificates: ok" in up.run_in("client-0", *health)
    for service in ("client-0", "server"):
        up.run_in(service, "python", "-c", KILL, check=False)
        until(lambda s=service: up.inspect(s)["RestartCount"] == 1)
        until(lambda s=service: up.inspect(s)["State"]["Status"] == "running")
    up("unpause", "client-2")

    up.finish("server", *CLIENTS)
    call("docker", "cp", f"{up.container('server')}:/runs/run-1", tmp_path / "run")
    events = fedcl.load_run(tmp_path / "run").summary["sites"]["events"]
    assert "resumed" in [own["event"] for own in events]
    assert_matches_a_local_run(tmp_path / "run", scenario, tmp_path / "local", tolerance=1e-8)


def test_one_definition_follows_three_months_through_a_crash(project, checkout, tmp_path):
    scenario = checkout / "server/scenario/scenario.yaml"
    scenario.write_text(
        "data: {kind: files, path: /data/rows, label: outcome, client: site, task: month,\n"
        "       ignore: [patient]}\n"
        "clients: {count: 3}\nmodel: linear\nschedule: {rounds_per_task: 2}\n"
        "training: {lr: 0.3, dtype: float64}\n"
    )
    up = project(checkout)
    up("up", "--detach", "--no-build")
    pooled = tmp_path / "pooled"
    pooled.mkdir()
    for month in (1, 2, 3):
        for name, service in enumerate(CLIENTS):
            rows = [["site", *COLUMNS], *([name, *row] for row in visits(str(name), month))]
            text = "".join(",".join(map(str, row)) + "\n" for row in rows)
            (pooled / f"{name}-{month}.csv").write_text(text)
            write = f'mkdir -p /data/rows && printf %s "$0" > /data/rows/{month}.csv'
            up.run_in(service, "sh", "-c", write, text)
        until(
            lambda m=month: re.search(rf"Model v{2 * m}-\w+ is in use at 3", up("logs", "server"))
        )
        if month == 2:
            up.run_in("server", "python", "-c", KILL, check=False)

    assert [up.inspect(service)["RestartCount"] for service in ("server", *CLIENTS)] == [1, 0, 0, 0]
    call("docker", "cp", f"{up.container('client-0')}:/state/run-1", tmp_path / "site")
    overrides = {"data.path": str(pooled)}
    assert_matches_a_local_run(tmp_path / "site", scenario, tmp_path / "local", overrides, 1e-8)


def test_two_operators_follow_their_readmes(project, checkout, tmp_path):
    alone = ["clients.count=1", "schedule.rounds_per_task=1"]
    bridge = json.loads(call("docker", "network", "inspect", "bridge"))[0]["IPAM"]["Config"][0]
    host = bridge.get("Gateway") or bridge["Subnet"].rpartition(".")[0] + ".1"
    settings = {
        "FEDCL_SERVER": (address := f"{host}:{free_port()}"),
        "FEDCL_PORT": address,
        "FEDCL_USER": f"{os.getuid()}:{os.getgid()}",
        "FEDCL_RUN": "trial",
        "FEDCL_OPTIONS": " ".join(f"--set {setting}" for setting in alone),
    }
    own = "".join(f"{key}={value}\n" for key, value in settings.items())
    for folder in (checkout / "server", checkout / "client"):
        (folder / ".env").write_text((folder / ".env.example").read_text() + own)
    server, site = project(checkout / "server"), project(checkout / "client")

    site("run", "--rm", "request")
    shutil.copy(site.folder / "certs/request.pem", server.folder / "certs")
    server("run", "--rm", "certs", "--host", host, "--sign", "/certs/request.pem")
    assert not list(server.folder.glob("certs/clients/*/key.pem"))
    shutil.copytree(server.folder / "certs/clients/0", site.folder / "certs", dirs_exist_ok=True)
    for party in (site, server):
        party("up", "--detach")
    server.finish("server")
    site.finish("client")

    scenario = server.folder / "scenario/scenario.yaml"
    assert_matches_a_local_run(server.folder / "runs/trial", scenario, tmp_path / "local", alone)
    assert (site.folder / "state/trial/model.safetensors").is_file()


def test_the_flower_profile_runs_the_app(project, checkout, tmp_path):
    # One round, because a SuperNode starts a process for each message.
    scenario = checkout / "flower-app/scenario.yaml"
    scenario.write_text(
        "data: digits\nclients: {count: 2}\nschedule: {rounds_per_task: 1}\n"
        "tasks: {kind: permuted, count: 1}\n"
        "evaluation: {every: end}\n"
    )
    flower = project(checkout)
    assert "The run is finished" in flower("run", "--rm", "flower-run", timeout=2 * LONG_S)
    call("docker", "cp", f"{flower.container('superlink')}:/runs/run-1", tmp_path / "run")
    assert_matches_a_local_run(tmp_path / "run", scenario, tmp_path / "local")
