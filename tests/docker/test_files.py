"""What can be told from the files, as Compose itself reads them."""

import re
import shutil
from pathlib import PurePosixPath

import pytest

from tests.docker import dockerfile
from tests.docker.dockerfile import REPOSITORY

CLIENTS = ["client-0", "client-1", "client-2"]
NODES = ["supernode-0", "supernode-1"]
FLOWER = ["superlink", *NODES, "flower-run"]
GPU = [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]


@pytest.fixture
def project(compose, checkout):
    return compose(checkout, "--profile", "flower")


def mounts(service):
    return {mount["target"]: mount for mount in service["volumes"]}


def test_up_starts_certificates_a_server_and_three_clients(compose, checkout):
    services = compose(checkout)["services"]
    assert services.keys() == {"certs", "server", *CLIENTS}
    assert [services[name]["command"] for name in CLIENTS] == [["--client", n] for n in "012"]


def test_every_party_follows_its_files(project, compose, checkout):
    parties = [project["services"][name] for name in ("server", *CLIENTS)]
    parties += [compose(checkout / role)["services"][role] for role in ("server", "client")]
    assert all("--follow" in party["entrypoint"] for party in parties)


def test_each_container_mounts_its_own_key_alone(project):
    keys = {
        name: {m["source"] for m in service["volumes"] if m["source"].startswith("keys-")}
        for name, service in project["services"].items()
    }
    own = {"server": {"keys-server"}} | {f"client-{n}": {f"keys-{n}"} for n in range(3)}
    every = {"keys-ca"}.union(*own.values())
    assert keys == own | {"certs": every} | {name: set() for name in FLOWER}
    assert all(mounts(project["services"][name])["/certs"]["read_only"] for name in own)
    assert project["services"]["certs"]["network_mode"] == "none"


def test_no_other_volume_is_shared_and_no_folder_with_keys_is_bound(project, checkout):
    every = [mount for service in project["services"].values() for mount in service["volumes"]]
    named = [m["source"] for m in every if m["type"] == "volume" and "keys-" not in m["source"]]
    assert len(named) == len(set(named))
    bound = {(m["source"], m.get("read_only")) for m in every if m["type"] == "bind"}
    assert bound == {(str(checkout / name), True) for name in ("server/scenario", "flower-app")}


def test_named_volumes_cover_folders_that_the_non_root_user_owns(project):
    assert dockerfile.said("runtime", "USER") == ["1000:1000"]
    assert "useradd --uid 1000 " in dockerfile.said("runtime", "RUN")[0]
    for service in (own for name, own in project["services"].items() if name != "certs"):
        assert "user" not in service
        named = {target for target, mount in mounts(service).items() if mount["type"] == "volume"}
        assert named <= set(dockerfile.owned_folders())


def test_every_service_builds_the_image_and_none_opens_a_port(project, checkout):
    for service in project["services"].values():
        assert service["build"] == {"context": str(checkout), "dockerfile": "docker/Dockerfile"}
        assert not {"image", "ports"} & service.keys()


def test_flower_makes_no_connection_of_its_own(project):
    switches = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    assert dockerfile.environment("runtime").items() >= switches.items()
    assert project["networks"]["flower"]["internal"]
    for name in FLOWER:
        assert project["services"][name]["environment"].items() >= switches.items()
        assert list(project["services"][name]["networks"]) == ["flower"]
    assert (
        "--disable-runtime-dependency-installation" in project["services"]["superlink"]["command"]
    )


def test_the_gpu_override_gives_those_who_train_cuda_and_a_gpu(compose, checkout):
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]
    services = compose(checkout, *files, "--profile", "flower")["services"]
    assert {name for name, service in services.items() if "deploy" in service} == {*CLIENTS, *NODES}
    for name in CLIENTS + NODES:
        assert services[name]["deploy"]["resources"]["reservations"]["devices"] == GPU
        assert services[name]["build"]["args"] == {"TORCH": "cuda"}


def test_a_site_with_the_example_settings_gets_cuda_from_its_gpu_override(compose, checkout):
    shutil.copy(checkout / "client/.env.example", checkout / "client/.env")
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml"]
    site = compose(checkout / "client", *files)["services"]["client"]
    assert site["image"] == "fedcl:cuda"
    assert site["deploy"]["resources"]["reservations"]["devices"] == GPU


def test_an_operators_server_does_not_see_the_authoritys_key(compose, checkout):
    services = compose(checkout / "server")["services"]
    assert list(services) == ["server"]
    sources = {target: mount["source"] for target, mount in mounts(services["server"]).items()}
    folders = {"/certs": "certs/server", "/scenario": "scenario", "/data": "data", "/runs": "runs"}
    assert sources == {target: str(checkout / "server" / name) for target, name in folders.items()}


@pytest.mark.parametrize("role", ["server", "client"])
def test_the_example_settings_are_the_ones_that_the_compose_file_reads(role):
    used = re.findall(r"\$\{(\w+)", (REPOSITORY / role / "compose.yaml").read_text())
    shown = re.findall(r"^(\w+)=", (REPOSITORY / role / ".env.example").read_text(), re.MULTILINE)
    assert set(shown) == set(used)


def test_weights_from_the_hub_land_in_a_volume_of_every_party(project, compose, checkout):
    parties = [project["services"][name] for name in ("server", *CLIENTS)]
    parties += [compose(checkout / role)["services"][role] for role in ("server", "client")]
    cache = PurePosixPath(dockerfile.environment("runtime")["HF_HOME"])
    for party in parties:
        writable = [target for target, mount in mounts(party).items() if not mount.get("read_only")]
        assert any(map(cache.is_relative_to, writable))


@pytest.mark.parametrize("role", ["server", "client"])
def test_a_proxy_in_the_settings_reaches_the_container(role, compose, checkout):
    example = (checkout / role / ".env.example").read_text()
    (checkout / role / ".env").write_text(example.replace("#https_proxy", "https_proxy"))
    environment = compose(checkout / role)["services"][role]["environment"]
    assert environment["https_proxy"] == "http://proxy.example.org:3128"


def test_server_and_site_ship_the_same_scenario():
    server, site = (REPOSITORY / role / "scenario/scenario.yaml" for role in ("server", "client"))
    assert server.read_text() == site.read_text()


def test_the_build_context_is_what_the_dockerfile_copies():
    rules = (REPOSITORY / ".dockerignore").read_text().splitlines()
    copied = {name for text in dockerfile.said("build", "COPY") for name in text.split()[:-1]}
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
