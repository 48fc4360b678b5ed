"""The Dockerfile's install steps and the compose services' own commands, run as processes."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from cryptography import x509
from safetensors.torch import load_file

import fedcl
from fedcl.scenario.shipped import shipped_presets, shipped_scenarios
from tests.docker.dockerfile import Image
from tests.docker.engine import Engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="the Dockerfile's steps need a POSIX shell"),
]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image.build(tmp_path_factory.mktemp("image"))


@pytest.fixture
def engine(compose, image, tmp_path):
    engine = Engine(image, tmp_path)
    yield engine
    engine.down()


def assert_matches_a_local_run(folder, scenario, out, overrides=()):
    fedcl.run(fedcl.load_scenario(scenario, overrides=overrides), out=out)
    deployed, local = (load_file(run / "model.safetensors") for run in (folder, out))
    assert local
    torch.testing.assert_close(deployed, local, atol=1e-4, rtol=0)  # float32


def keys_within(container):
    walk = os.walk(container.root, followlinks=True)
    return [container.root / folder / "key.pem" for folder, _, files in walk if "key.pem" in files]


def test_the_image_holds_its_own_fedcl_with_the_shipped_files(image):
    code = "import importlib.util; print(importlib.util.find_spec('fedcl').origin)"
    origin = subprocess.check_output([image.venv / "bin/python", "-I", "-c", code], text=True)
    package = Path(origin.strip()).parent
    assert package.samefile(image.packages / "fedcl")
    for name, files in (("scenarios", shipped_scenarios()), ("strategies", shipped_presets())):
        assert files
        assert all((package / "shipped" / name / f"{file}.yaml").is_file() for file in files)


def test_up_runs_three_clients_to_the_end(compose, checkout, engine, tmp_path):
    project = compose(checkout)
    server = engine.start(project, "server")
    server.await_health()
    clients = [engine.start(project, "client-0")]
    assert clients[0].is_healthy()  # The run cannot end before the others have joined.
    clients += [engine.start(project, name) for name in ("client-1", "client-2")]
    for container in (server, *clients):
        container.finish()

    assert not server.is_healthy()
    scenario = checkout / "server/scenario/scenario.yaml"
    assert_matches_a_local_run(engine.volume("runs") / "run-1", scenario, tmp_path / "local")
    for n in range(3):
        assert (engine.volume(f"state-{n}") / "run-1/model.safetensors").is_file()
    seen = [[key.resolve().parent for key in keys_within(c)] for c in (server, *clients)]
    own = ["server", "clients/0", "clients/1", "clients/2"]
    assert seen == [[(engine.volume("certs") / name).resolve()] for name in own]

    # On loopback the clients dialled 127.0.0.1. In Docker they dial the service's name.
    certificate = x509.load_pem_x509_certificate(server.inside("/certs/cert.pem").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert "--address=server:9092" in clients[0].service["entrypoint"]
    assert x509.DNSName("server") in names


def test_two_operators_follow_their_readmes(compose, checkout, engine, tmp_path):
    alone = ["clients.count=1", "schedule.rounds_per_task=1"]
    options = " ".join(f"--set {setting}" for setting in alone)
    own = f"FEDCL_SERVER=server:9092\nFEDCL_RUN=trial\nFEDCL_OPTIONS={options}\n"
    server, site = checkout / "server", checkout / "client"
    for folder in (server, site):
        (folder / ".env").write_text((folder / ".env.example").read_text() + own)

    certs = compose(server, "--profile", "certs")
    engine.start(certs, "certs", ["--host", "server", "--clients", "1"]).finish()
    shutil.copytree(server / "certs/clients/0", site / "certs", dirs_exist_ok=True)
    for party in (engine.start(compose(server), "server"), engine.start(compose(site), "client")):
        party.finish()

    scenario = server / "scenario/scenario.yaml"
    assert_matches_a_local_run(server / "runs/trial", scenario, tmp_path / "local", alone)
    assert (site / "state/trial/model.safetensors").is_file()


@pytest.mark.skipif(
    not os.environ.get("FEDCL_TEST_FLOWER_PROFILE"),
    reason="costs as much as all the others together; set FEDCL_TEST_FLOWER_PROFILE=1",
)
def test_the_flower_profile_runs_the_app(compose, checkout, engine, tmp_path):
    # One round, because a SuperNode starts a process for each message.
    scenario = checkout / "flower-app/scenario.yaml"
    scenario.write_text("data: digits\nclients: {count: 2}\nschedule: {rounds_per_task: 1}\n"
                        "tasks: {kind: permuted, count: 1}\n")  # fmt: skip
    files = set(scenario.parent.rglob("*"))

    log = engine.start(compose(checkout, "--profile", "flower"), "flower-run").finish()

    assert "The run is finished" in log, log
    assert_matches_a_local_run(engine.volume("flower-runs") / "run-1", scenario, tmp_path / "local")
    for n in range(2):
        assert (engine.volume(f"flower-state-{n}") / "run-1/model.safetensors").is_file()
    assert set(scenario.parent.rglob("*")) == files  # Docker mounts the folder read-only
