"""`compression.bits` among real sites."""

import shutil

import pytest

from fedcl.sites.client import introduction
from tests.server.interruptions import Crash, Watch, crash, table
from tests.sites.rig import LONG_S, finish, outcomes, small
from tests.sites.test_failures import dying

pytestmark = pytest.mark.slow


def coded(**overrides):
    return small(**{"compression": {"bits": 2}, "model__hidden": [200]} | overrides)


def downloads(federation, client):
    messages = table(federation.out, "messages")
    wanted = (str(client), "down", "weights")
    return [int(m["bytes"]) for m in messages if (m["client"], m["direction"], m["part"]) == wanted]


MODEL_BYTES = 8 * (65 * 200 + 201 * 10)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"method": "fedavg", "clients__sampling": {"per_round": 1}},
        {"method": "fedavg", "secure_aggregation": True},
    ],
    ids=["fedcurv", "sampled", "secure sums"],
)
def test_a_server_that_crashes_ends_as_the_simulation(federation, matches_simulation, overrides):
    scenario = coded(checkpoint__every=1, **overrides)
    sites = federation.join_all(scenario)
    assert isinstance(federation.serve(scenario, Watch({3: crash})).exception(LONG_S), Crash)
    finish(federation.serve(scenario), *sites)
    matches_simulation(scenario)


def test_no_message_holds_a_whole_model(federation):
    wire = federation.run(coded(method="fedavg")).summary["communication"]["wire"]
    assert sum(size for name, size in wire.items() if "down" in name) < MODEL_BYTES


def test_a_site_with_other_first_weights_is_sent_the_model_once(federation, monkeypatch):
    monkeypatch.setattr(introduction, "first_checksum", lambda resolved: 1)
    federation.run(coded())
    first, *later = downloads(federation, 0)
    assert max(later) < MODEL_BYTES / 8 < MODEL_BYTES < first


def test_a_site_that_has_lost_its_state_is_sent_the_model_once(federation):
    others = federation.join_all(coded(), [0, 2])
    first = dying(federation, coded(), 1, 3)
    server = federation.serve(coded())
    first.exception(LONG_S)
    shutil.rmtree(federation.folder / "site-1")
    finish(server, *others, *federation.join_all(coded(), [1]))
    assert outcomes(federation.out, 1) == ["merged"] * 4
    assert [size > MODEL_BYTES for size in downloads(federation, 1)] == [False, False, True, False]
