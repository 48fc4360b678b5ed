"""Sites behind a proxy. The test plays the proxy, which passes nothing on."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from fedcl.core.errors import InputError, RunError
from fedcl.sites.transport import authority
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.dial import UnreachableError, answer_server
from fedcl.sites.transport.health import reach
from fedcl.sites.transport.proxy import proxy_for

SERVER = "server.test:9092"
WAITING = SimpleNamespace(over=False)


@pytest.fixture(autouse=True)
def _no_other_proxy(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def site(tmp_path):
    authority.update(tmp_path, ["0"])
    return Credentials.of_client(tmp_path, "0")


@pytest.fixture
def proxy(monkeypatch):
    class Declining(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_response(self.server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Declining) as server:
        server.place = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("https_proxy", f"http://site:secret@{server.place}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("status", "cure"), [(403, "allow that host"), (407, "your login")])
def test_a_refusing_proxy_is_named_and_ends_join(status, cure, proxy, site):
    proxy.status = status
    with pytest.raises(InputError, match=f"the proxy refuses.*HTTP {status}.*{cure}"):
        answer_server(SERVER, site, WAITING, print, wait_s=5)
    with pytest.raises(RunError, match=f"^proxy: .*{cure}"):
        reach(SERVER, site, print, print)


def test_a_site_waits_for_a_server_that_its_proxy_cannot_reach_yet(proxy, site):
    proxy.status = 503
    notes = []
    with pytest.raises(UnreachableError, match=f"through the proxy at {proxy.place},"):
        answer_server(SERVER, site, WAITING, notes.append, wait_s=0.01)
    assert proxy.place in notes[0]
    assert "secret" not in notes[0]
    with pytest.raises(RunError, match=f"^proxy: .* cannot reach {SERVER}"):
        reach(SERVER, site, print, print)


def test_health_names_a_proxy_that_is_not_there(site, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(RunError, match=r"^proxy: no proxy answers at 127\.0\.0\.1"):
            reach(SERVER, site, print, print)


def test_hosts_in_no_proxy_and_this_machine_are_reached_directly(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128/")
    monkeypatch.setenv("no_proxy", ".ward.test, 192.0.2.0/24")
    for host in ("east.ward.test", "192.0.2.7", "localhost", "[::1]"):
        assert proxy_for(host) is None
    assert proxy_for("server.test") == proxy_for("198.51.100.7") == "proxy.test:3128"
