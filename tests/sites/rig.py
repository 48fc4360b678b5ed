"""A federation in one process: a thread for each party, and real gRPC between them."""

import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file

import fedcl
from fedcl.runtimes.grpc import join, serve
from fedcl.sites.client.site import Site, open_site
from fedcl.sites.server.rendezvous import Timeouts
from fedcl.sites.transport import authority
from fedcl.sites.transport.credentials import Credentials
from tests.server.interruptions import Watch, assert_same_confusion, table

LONG_S = 120
"""Only a test that is failing waits this long."""

SMALL = {
    "data": "digits",
    "tasks": {"kind": "permuted", "count": 2},
    "clients": {"count": 3, "partition": {"kind": "dirichlet", "alpha": 1.0}},
    "model": {"kind": "mlp", "hidden": [16]},
    "method": "fedcurv",
    "training": {
        "lr": 0.05,
        "batch_size": 128,
        "dtype": "float64",
        "momentum": 0.5,
        "optimizer_state": "run",
    },
    "schedule": {"rounds_per_task": 2},
}
"""With momentum that lasts the run, a site that starts from the wrong state changes the result."""


def small(**overrides):
    return fedcl.load_scenario(
        SMALL, overrides={k.replace("__", "."): v for k, v in overrides.items()}
    )


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + LONG_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def start(work: Callable[[], object]) -> Future:
    future: Future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Federation:
    def __init__(self, folder: Path):
        self.folder, self.certs, self.out = folder, folder / "certs", folder / "out"
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.sites: list[Site] = []
        authority.update(self.certs, ["0", "1", "2", "3"])

    def serve(
        self, scenario, log=None, *, timeout_s=LONG_S, wait_s=LONG_S, gather_s=0, **options
    ) -> Future:
        self.log, own = log or Watch(), Credentials.of_server(self.certs)
        options |= {"device": "cpu", "timeouts": Timeouts(timeout_s, wait_s, LONG_S, gather_s)}
        return start(lambda: serve(scenario, self.out, own, self.address, self.log, **options))

    def site(self, scenario, client, state=None) -> Site:
        state = state or self.folder / f"site-{client}"
        self.sites.append(open_site(scenario, str(client), state, torch.device("cpu"), str))
        return self.sites[-1]

    def join(self, site, certs=None, address=None) -> Future:
        own = Credentials.of_client(certs or self.certs, site.name)
        return start(lambda: join(site, own, address or self.address, str))

    def join_all(self, scenario, clients=None) -> list[Future]:
        clients = range(scenario.clients.count) if clients is None else clients
        return [self.join(site) for site in [self.site(scenario, client) for client in clients]]

    def run(self, scenario, **options):
        sites = self.join_all(scenario)
        return finish(self.serve(scenario, **options), *sites)

    def close(self):
        for site in self.sites:
            site.over = True


def finish(server: Future, *sites: Future):
    result = server.result(LONG_S)
    for site in sites:
        site.result(LONG_S)
    assert result.summary["status"] == "finished"
    return result


def tamper(site: Site, change) -> Site:
    """`change(asked, answer)` gives the packet that the site sends in place of its answer."""
    honest = site._answer
    site._answer = lambda asked: change(asked, honest(asked))
    return site


def round_of(asked):
    """The round of a request to train, and None for any other request."""
    return asked.header.job.round if asked.header.kind == "train_request" else None


def in_round(number: int, act: Callable[[], object]):
    """A change for `tamper` that acts once, after that round's state is saved and before the
    reply is sent."""
    pending = [act]

    def change(asked, answer):
        if round_of(asked) == number and pending:
            pending.pop()()
        return answer

    return change


class Proxy:
    """A loopback link to the server that can be cut or held up, and that counts its bytes."""

    def __init__(self, port: int):
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sizes: list[int] = []
        self._open: list[socket.socket] = []
        self._allowed, self._parted = math.inf, False
        start(self._accept)

    def allow(self, more: float):
        """Carry about this many more bytes, and then hold the rest."""
        self._allowed = sum(self.sizes) + more

    def holds(self) -> bool:
        return sum(self.sizes) >= self._allowed

    def cut(self):
        ends, self._open = self._open, []
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def part(self):
        """Cut the link, and keep it cut until `heal`."""
        self._parted = True
        self.cut()

    def heal(self):
        self._parted = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._open.append(self._listener)
        self.allow(math.inf)
        self.cut()
        self._listener.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                if self._parted:
                    raise OSError
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            self._open += [near, far]
            start(lambda a=near, b=far: self._pump(a, b))
            start(lambda a=far, b=near: self._pump(a, b))

    def _pump(self, source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                while self.holds():
                    time.sleep(0.05)
                self.sizes.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def outcomes(run: Path, client: int) -> list[str]:
    """What became of each job of this client."""
    sent = (r for r in table(run, "messages") if (r["direction"], r["part"]) == ("down", "weights"))
    return [row["outcome"] for row in sent if row["client"] == str(client)]


def assert_same_run(local: Path, out: Path, sites: list[Path]) -> None:
    """The models, wherever they lie, the ledger but for its times, and the scores."""
    models = [path.relative_to(local) for path in local.glob("clients/**/*.safetensors")]
    found = {p.relative_to(s): p for s in sites for p in s.glob("clients/**/*.safetensors")}
    assert sorted(found) == sorted(models)
    assert not (out / "clients").exists()
    pairs = [(local / name, found[name]) for name in models]
    if (local / "model.safetensors").exists():
        pairs += [(local / "model.safetensors", p / "model.safetensors") for p in (out, *sites)]
    assert pairs
    for expected, actual in pairs:
        torch.testing.assert_close(load_file(actual), load_file(expected), rtol=0, atol=1e-8)

    def without(run, name, *columns):
        return [{k: v for k, v in row.items() if k not in columns} for row in table(run, name)]

    for name, *columns in (("messages", "sent_s", "arrived_s"), ("evaluations", "score")):
        assert without(out, name, *columns) == without(local, name, *columns)
    scores = [[float(r["score"] or 0) for r in table(run, "evaluations")] for run in (out, local)]
    torch.testing.assert_close(*scores, rtol=0, atol=1e-7)
    assert_same_confusion(out, local)
