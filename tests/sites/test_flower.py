"""The Flower app, on a real SuperLink and behind a grid in this process."""

import os
import tomllib
from pathlib import Path

import pytest
from flwr.app import Context, Error, Message, RecordDict

import fedcl
from fedcl.core.errors import RunError
from fedcl.runtimes.flower import build_apps
from fedcl.sites.server import reception
from tests.server.interruptions import table
from tests.sites.rig import assert_same_run
from tests.sites.superlink import flwr_run

APP = Path(__file__).parents[2] / "flower-app"
SETTINGS = [
    "training.dtype=float64",
    "training.epochs=1",
    "training.momentum=0.5",
    "training.optimizer_state=run",
    "schedule.rounds_per_task=1",
    "evaluation.every=end",
]
"""Few messages, because a SuperNode starts a process for each."""


def assert_simulated(folder, settings=SETTINGS):
    fedcl.run(APP / "scenario.yaml", folder / "local", overrides=settings, device="cpu")
    assert_same_run(folder / "local", folder / "out", [folder / "site-0", folder / "site-1"])
    assert fedcl.load_run(folder / "out").summary["environment"]["runtime"] == "flower"
    assert (folder / "out/report.html").is_file()
    assert {row["client"] for row in table(folder / "out", "holdings")} == {"0", "1"}


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the relay needs a POSIX shell")
def test_a_superlink_with_two_supernodes_gives_the_local_run(tmp_path, processes):
    nodes = [
        f"{key}={client} device='cpu' state='{tmp_path / f'site-{client}'}'"
        for client, key in enumerate(["client", "partition-id"])
    ]
    run = f"out='{tmp_path / 'out'}' device='cpu' set='{'; '.join(SETTINGS)}'"
    assert "The run is finished" in flwr_run(processes, tmp_path, APP, run, nodes)
    assert_simulated(tmp_path)


class Nodes:
    """The part of a grid that the server uses. Like a SuperNode, it remembers nothing."""

    def __init__(self, folder, *nodes, **run):
        defaults = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
        own = {"out": str(folder / "out"), "set": "; ".join(SETTINGS), "device": "cpu"}
        self.run, self.replies, self.sent = defaults["config"] | own | run, {}, 0
        self.nodes = {
            10 + place: {"state": str(folder / f"site-{place}"), "device": "cpu"} | node
            for place, node in enumerate(nodes)
        }
        self.server, self.client = build_apps(APP)

    def play(self):
        self.server(self, Context(1, 1, {}, RecordDict(), self.run))

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            self.sent += 1
            name = message.metadata.__dict__["_message_id"] = str(self.sent)
            node = message.metadata.dst_node_id
            context = Context(1, node, self.nodes[node], RecordDict(), self.run)
            self.replies[name] = self.client(message, context)
            yield name

    def pull_messages(self, names):
        return [self.replies.pop(name) for name in names if name in self.replies]


@pytest.mark.slow
def test_the_app_gives_the_local_run_despite_nodes_that_fail(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(reception, "REJOIN_S", 0)
    grid = Nodes(tmp_path, {"client": 0}, {"partition-id": 1}, {"client": 7}, {})
    client, jobs = grid.client, []

    def dies_on_the_third_job(message, context):
        reply = client(message, context)
        if message.metadata.message_type == "train":
            jobs.append(message)
            if len(jobs) == 3:
                return Message(Error(5, "the node is gone"), reply_to=message)
        return reply

    grid.client = dies_on_the_third_job
    grid.play()
    assert_simulated(tmp_path)
    assert len(jobs) == 5
    for said in ("the node is gone", "has no client '7'", "'client' in the node config"):
        assert said in caplog.text


@pytest.mark.parametrize(
    ("config", "reason"),
    [({"timeout": "soon"}, "'timeout' in the run config"), ({"set": "trainng.lr=1"}, "training")],
)
def test_a_wrong_run_config_fails_the_run_with_the_reason(config, reason, tmp_path):
    with pytest.raises(RunError, match=reason):
        Nodes(tmp_path, **config).play()
    assert not (tmp_path / "out").exists()
