"""`fedcl serve` and `fedcl join` as an operator runs them, each party in its own process."""

import math
import shutil

import pytest

import fedcl
from fedcl.cli import main
from fedcl.scenario import dump_scenario
from tests.server.interruptions import shipped
from tests.sites.processes import cold
from tests.sites.rig import Proxy, assert_same_run, free_port, small

pytestmark = pytest.mark.slow


class Commands:
    """The command lines of one run. Each party has only its own certificates."""

    def __init__(self, folder, scenario):
        self.folder, self.certs, self.port = folder, folder / "certs", free_port()
        self.address = f"127.0.0.1:{self.port}"
        assert main(["certs", str(self.certs), "--clients", "2"]) == 0
        self.file = self.write("scenario.yaml", scenario)

    def write(self, name, scenario):
        (self.folder / name).write_text(dump_scenario(scenario))
        return self.folder / name

    def serve(self, *more):
        return [
            "serve",
            self.file,
            "--certs",
            self.certs / "server",
            "--address",
            self.address,
            "--out",
            self.folder / "out",
            "--device",
            "cpu",
            "--timeout",
            "10 min",
            *more,
        ]

    def join(self, client, *more, certs=None, address=None, state=None):
        return [
            "join",
            self.file,
            "--certs",
            certs or self.certs / "clients" / str(client),
            "--address",
            address or self.address,
            "--client",
            client,
            "--device",
            "cpu",
            "--state",
            self.folder / (state or f"site-{client}"),
            *more,
        ]

    def simulate(self):
        fedcl.run(self.file, self.folder / "local", device="cpu")

    def assert_simulated(self):
        sites = [self.folder / "site-0", self.folder / "site-1"]
        assert_same_run(self.folder / "local", self.folder / "out", sites)


def test_five_methods_and_an_extension_give_the_local_runs(tmp_path, processes):
    two = {"clients.count": 2, "tasks.per_client": 2, "model.hidden": [16]}
    made = {"tasks.order": [[0, 1], [1, 2]], "model.hidden": 16}
    scenarios = {
        **{name: small(method=name, clients__count=2) for name in ("fedavg", "fedprox", "fedcurv")},
        "fedweit": shipped("fedweit-digits", **two),
        "confedmade": shipped("confedmade-digits", **two | made),
    }
    runs = {name: Commands(tmp_path / name, scenario) for name, scenario in scenarios.items()}
    grown = runs["fedcurv"]
    longer = grown.write("longer.yaml", small(clients__count=2, tasks__count=3))
    serving = [*(run.serve() for run in runs.values()), grown.serve("--extend", longer)]
    parties = [processes.in_turn(serving)]
    for client in (0, 1):
        joining = [run.join(client) for run in runs.values()]
        parties.append(processes.in_turn([*joining, ["join", longer, *grown.join(client)[2:]]]))
    for run in runs.values():
        run.simulate()
    fedcl.resume(grown.folder / "local", extend=longer, device="cpu")

    assert [party.exits() for party in parties] == [[0] * 6] * 3
    for run in runs.values():
        run.assert_simulated()
    assert fedcl.load_run(grown.folder / "out").summary["rounds"] == 6


def test_kills_a_cut_and_strangers_leave_the_unbroken_run(tmp_path, processes):
    run = Commands(
        tmp_path, small(clients__count=2, schedule__rounds_per_task=15, checkpoint__every=3)
    )
    assert main(["certs", str(tmp_path / "other"), "--clients", "1"]) == 0
    bare = shutil.copytree(run.certs / "clients" / "0", tmp_path / "bare")
    (bare / "cert.pem").unlink()
    strangers = {
        "there is no certificate": run.join(0, certs=bare, state="spare"),
        "another CA": run.join(0, certs=tmp_path / "other", state="spare"),
        "with the certificate of client 1": run.join(
            0, certs=run.certs / "clients/1", state="spare"
        ),
        "training.lr is 0.5": run.join(0, "--set", "training.lr=0.5", state="spare"),
    }

    with Proxy(run.port) as link:
        # The run cannot get past client 1's link, so each fault comes in the middle of it.
        def go_on():
            link.allow(200_000)  # about four rounds
            processes.until(link.holds, server, steady, site)

        link.allow(0)
        joining = ["fedcl", *run.join(1, address=link.address)]
        server, site = processes.start("fedcl", *run.serve()), processes.start(*joining)
        steady = processes.start("fedcl", *run.join(0), how=cold)
        go_on()

        refused = processes.in_turn(strangers.values())
        site.kill()
        site = processes.start(*joining)
        assert refused.exits() == [2] * 4
        assert [reason for reason in strangers if reason not in refused.output] == []
        go_on()
        assert server.output.count("Client 1 has joined") >= 2

        server.kill()
        assert 0 < len(fedcl.load_run(tmp_path / "out").rounds) < 30
        server = processes.start("fedcl", *run.serve())
        go_on()

        server.terminate()  # as `docker stop` does
        assert server.wait() == 130
        server = processes.start("fedcl", *run.serve())
        go_on()

        link.cut()
        link.allow(math.inf)
        assert [party.wait() for party in (server, steady, site)] == [0, 0, 0]
        assert server.output.count("Client 1 has joined") >= 2
    run.simulate()
    run.assert_simulated()
