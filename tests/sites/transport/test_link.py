"""The transport alone, with sites that echo."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import grpc
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedcl.cli import main
from fedcl.core.errors import InputError, RunError
from fedcl.network.records import ensure_identity
from fedcl.scenario import load_scenario, portable
from fedcl.sites.protocol import PROTOCOL
from fedcl.sites.transport import authority, stream
from fedcl.sites.transport.channel import explain_tls_error, open_channel
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.dial import UnreachableError, answer_server
from fedcl.sites.transport.grid import GrpcGrid
from tests.sites.rig import LONG_S, free_port, start, until

LIMIT = 12 << 20
ATTEND = f"/{stream.SERVICE}/{stream.METHOD}"


class Echo:
    def __init__(self, times=1):
        self.times, self.over = times, False

    def answer(self, message):
        self.over = self.times == 1
        return Message(holding(message.content["c"]["data"] * self.times), reply_to=message)


def holding(data):
    return RecordDict({"c": ConfigRecord({"data": data})})


@pytest.fixture
def certs(tmp_path):
    authority.update(tmp_path / "certs", ["0"])
    return tmp_path / "certs"


@pytest.fixture
def grid(certs):
    ensure_identity()
    with GrpcGrid("127.0.0.1:0", Credentials.of_server(certs), 1, str, LIMIT) as listening:
        yield listening


def exchange(grid, certs, echo, data):
    site = start(
        lambda: answer_server(grid.address, Credentials.of_client(certs, "0"), echo, str, 1)
    )
    until(grid.get_node_ids)
    [node] = grid.get_node_ids()
    assert grid.certified_name(node) == "0"
    return site, grid.send_and_receive([Message(holding(data), node, "query")], timeout=LONG_S)


def test_a_message_larger_than_grpc_takes_goes_in_chunks(grid, certs):
    data = os.urandom(9 << 20)  # gRPC refuses a frame over 4 MiB
    site, [reply] = exchange(grid, certs, Echo(), data)
    assert reply.content["c"]["data"] == data
    site.result(LONG_S)


def test_a_reply_over_the_limit_is_refused(grid, certs):
    site, replies = exchange(grid, certs, Echo(times=2), bytes(7 << 20))
    assert replies == []
    with pytest.raises(InputError, match=r"over the limit of 12,582,912.*--max-message"):
        site.result(LONG_S)


def test_a_download_over_the_limit_stops_the_server(grid):
    with pytest.raises(RunError, match="over the limit"):
        grid.push_messages([Message(holding(bytes(LIMIT)), 2, "query")])


@pytest.mark.parametrize("foreign", [False, True])
def test_tls_admits_no_one_without_a_certificate_from_the_ca(grid, certs, tmp_path, foreign):
    authority.update(tmp_path / "other", ["0"])
    other = Credentials.of_client(tmp_path / "other", "0")
    shown = (other.key, other.certificate) if foreign else ()
    tls = grpc.ssl_channel_credentials((certs / "ca" / "ca.pem").read_bytes(), *shown)
    with grpc.secure_channel(grid.address, tls, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(ATTEND)(iter([b"junk"]), timeout=LONG_S)
        assert call.code() == grpc.StatusCode.UNAVAILABLE  # past TLS it is INVALID_ARGUMENT
    assert grid.get_node_ids() == []


def test_what_is_no_answer_ends_that_connection_alone(grid, certs):
    unasked = stream.serialise(Message(holding(b""), 1, "query"), LIMIT)
    cases = {
        "does not begin with its length": [b"junk"],
        "longer than": [(2).to_bytes(8, "little"), b"abc"],
        "answers nothing": list(stream.frames(unasked)),
    }
    with open_channel(grid.address, Credentials.of_client(certs, "0")) as channel:
        for reason, frames in cases.items():
            call = channel.stream_stream(ATTEND)(iter(frames), timeout=LONG_S)
            assert call.code() == grpc.StatusCode.INVALID_ARGUMENT and reason in call.details()
    until(lambda: not grid.get_node_ids())
    assert len(exchange(grid, certs, Echo(), b"fine")[1]) == 1


def test_a_reply_that_cannot_be_parsed_ends_that_connection(grid, certs):
    def garbage(asked):
        asked.wait(LONG_S)
        yield from stream.frames(b"\xff" * 20)
        done.wait(LONG_S)

    asked, done = threading.Event(), threading.Event()
    with open_channel(grid.address, Credentials.of_client(certs, "0")) as channel:
        call = channel.stream_stream(ATTEND)(garbage(asked), timeout=LONG_S)
        until(grid.get_node_ids)
        [node] = grid.get_node_ids()
        names = grid.push_messages([Message(holding(b""), node, "query")])
        asked.set()
        until(lambda: list(grid.pull_messages(names)) or not grid.get_node_ids())
        done.set()
        with pytest.raises(grpc.RpcError, match="not one of Flower's"):
            list(call)
    assert grid.why_closed(node) == "a message is not one of Flower's"


def test_a_host_that_the_certificate_lacks_is_explained(grid, certs):
    own = Credentials.of_client(certs, "0")
    tls = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
    options = [("grpc.ssl_target_name_override", "hub.example"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(grid.address, tls, options) as channel:
        call = channel.stream_stream(ATTEND)(iter([]), timeout=LONG_S)
        assert "--host hub.example" in explain_tls_error(call, "hub.example:9092", own)


def test_two_servers_cannot_share_a_port(grid, certs):
    with pytest.raises(InputError, match="the port is taken"):
        GrpcGrid(grid.address, Credentials.of_server(certs), 1, str)


def test_a_site_can_be_told_to_give_up(certs):
    with pytest.raises(UnreachableError):
        answer_server(
            f"127.0.0.1:{free_port()}", Credentials.of_client(certs, "0"), Echo(), str, 0.1
        )


def test_health(grid, certs, capsys):
    for folder in (certs, certs / "server", certs / "clients" / "0"):
        assert main(["health", "--certs", str(folder), "--address", grid.address]) == 0
    assert main(["health", "--certs", str(certs), "--address", f"127.0.0.1:{free_port()}"]) == 1
    assert "no server answers" in capsys.readouterr().err
    assert main(["health", "--certs", str(certs), "--address", "localhost"]) == 2


def test_health_needs_no_torch_and_no_proxy_on_loopback(grid, certs):
    script = "import sys; from fedcl.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    proxy = {"grpc_proxy": f"http://127.0.0.1:{free_port()}", "no_grpc_proxy": "", "no_proxy": ""}
    command = [sys.executable, "-c", script, "health", "--certs", certs, "--address", grid.address]
    subprocess.run(command, check=True, env=os.environ | proxy)


def test_health_names_the_first_check_that_fails(certs, tmp_path, capsys, monkeypatch):
    def failure(address, folder=certs / "clients" / "0", *more):
        assert main(["health", "--certs", str(folder), "--address", address, *more]) == 1
        printed = capsys.readouterr()
        return printed.out.count(": ok"), printed.err.removeprefix("error: ")

    authority.update(tmp_path / "other", ["0"])
    about = {"protocol": PROTOCOL, "scenario": portable(load_scenario("quickstart"))}
    own, description = Credentials.of_server(certs), json.dumps(about).encode()
    with GrpcGrid("127.0.0.1:0", own, 1, str, description=description) as grid:
        address = grid.address
        assert main(["health", "quickstart", "--certs", str(certs), "--address", address]) == 0
        assert capsys.readouterr().out.count(": ok") == 4
        found = [failure(address, certs, "quickstart", "--seed", "7")]
        found.append(failure(address, tmp_path / "other"))
        authority.update(certs, revoke=["0"])
        found.append(failure(address))
    found.append(failure(address))

    def unknown(*_):
        raise socket.gaierror("unknown")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    found.append(failure(address))
    assert [(passed, said.partition(":")[0]) for passed, said in found] == [
        (3, "scenario"),
        (2, "certificates"),
        (2, "certificates"),
        (1, "port"),
        (0, "name lookup"),
    ]
    assert "seed is 7" in found[0][1] and "another CA" in found[1][1] and "revoked" in found[2][1]


def test_a_site_makes_its_own_key_and_only_a_request_travels(grid, certs, tmp_path, capsys):
    def sign(folder, *more):
        return main(["certs", str(certs), "--sign", str(folder / "request.pem"), *more])

    site, second = tmp_path / "site", tmp_path / "second"
    for folder in (site, second):
        assert main(["certs", str(folder), "--request", "north"]) == 0
    assert sign(site) == 0
    issued = certs / "clients" / "north"
    assert sorted(file.name for file in issued.iterdir()) == ["ca.pem", "cert.pem"]
    shutil.copytree(issued, site, dirs_exist_ok=True)
    health = ["health", "--certs", str(site), "--address", grid.address]
    assert main(health) == 0
    assert sign(second) == 2 and "for another key" in capsys.readouterr().err
    assert sign(second, "--revoke", "north") == 0 and main(health) == 1
    (site / "request.pem").write_text("no request")
    assert sign(site) == 2
