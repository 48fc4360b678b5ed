"""What was simulated is what is deployed."""

import threading

import pytest

import fedcl
from fedcl.core.errors import InputError
from fedcl.data import Source
from tests.server.interruptions import Watch, shipped, table
from tests.sites.rig import LONG_S, Proxy, finish, in_round, outcomes, small, tamper
from tests.training.rig import USUAL_PROTOCOL

SCENARIOS = {
    "fedavg": lambda: small(method="fedavg", clients__sampling={"per_round": 2}),
    "fedcurv": small,
    "protocol": lambda: small(
        method="replay", tasks__kind="rotated", training=USUAL_PROTOCOL | {"momentum": 0}
    ),
    "fedweit": lambda: shipped(
        "fedweit-digits", **{"clients.count": 2, "tasks.per_client": 2, "model.hidden": [16]}
    ),
    "confedmade": lambda: shipped("confedmade-digits", **{"model.hidden": 16}),
    "compressed": lambda: small(
        compression={"up": [{"kind": "topk", "fraction": 0.1}, "int8"], "down": "topk"}
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_grpc_gives_the_local_weights_ledger_and_scores(name, federation, matches_simulation):
    federation.run(SCENARIOS[name]())
    matches_simulation(SCENARIOS[name]())
    for file in ("scenario.yaml", "data.json"):
        site = federation.folder / "site-0"
        assert (site / file).read_text() == (federation.out / file).read_text()


def test_wire_bytes_lie_between_the_ledger_and_what_the_link_carried(federation):
    scenario = small(model__hidden=[200])
    with Proxy(federation.port) as link:
        sites = [federation.site(scenario, client) for client in range(3)]
        joined = [federation.join(site, address=link.address) for site in sites]
        sizes = finish(federation.serve(scenario), *joined).summary["communication"]
    wire = sizes["wire"]
    for way in ("up", "down"):
        assert sizes[f"{way}_bytes"] < wire[f"training_{way}_bytes"] < 1.01 * sizes[f"{way}_bytes"]
    model = 8 * (65 * 200 + 201 * 10)
    # Three clients are scored at the start and at two ends of a task, and get one Shutdown each.
    assert wire["evaluation_down_bytes"] == pytest.approx(9 * model, rel=0.01)
    assert 1 < sum(link.sizes) / (sum(wire.values()) + 3 * model) < 1.05


def test_async_goes_on_while_a_site_is_still_training(federation):
    scenario = small(method="fedasync", schedule__rounds_per_task=4, evaluation__every="end")
    go = threading.Event()
    slow = tamper(federation.site(scenario, 2), in_round(1, lambda: go.wait(LONG_S)))
    sites = [federation.join(slow), *federation.join_all(scenario, [0, 1])]
    result = finish(federation.serve(scenario, Watch({7: go.set})), *sites)
    assert [row["clients"] for row in table(federation.out, "rounds")] == ["1"] * 8
    assert len(outcomes(federation.out, 2)) == 1
    assert max(int(row["staleness"]) for row in table(federation.out, "messages")) >= 7
    assert result.summary["scored"]["clients"] == 3


EXTENSIONS = {
    "classes": (
        {"tasks": {"kind": "split", "count": 5, "per_client": 1}},
        {"tasks": {"kind": "split", "count": 5, "per_client": 2}},
    ),
    "outputs": (
        {"tasks__setting": "task", "tasks__count": 1},
        {"tasks__setting": "task", "tasks__count": 2},
    ),
    "clients": ({"clients__count": 2}, {"clients__count": 3, "schedule__rounds_per_task": [2, 3]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTENSIONS)
def test_an_extension_matches_the_simulated_one(name, federation, matches_simulation):
    first, longer = (small(**overrides) for overrides in EXTENSIONS[name])
    federation.run(first)
    federation.run(longer, extend=True)
    matches_simulation(first, longer)
    finish(federation.serve(longer, extend=True))


def test_a_folder_takes_no_other_scenario_and_no_simulation(federation):
    federation.run(small())
    with pytest.raises(InputError, match=r"rounds_per_task is 3, and the run has 2.*--extend"):
        federation.serve(small(schedule__rounds_per_task=3)).result(LONG_S)
    with pytest.raises(InputError, match=r"training\.lr.*may only add"):
        federation.serve(small(training__lr=0.5), extend=True).result(LONG_S)
    with pytest.raises(InputError, match="real sites"):
        fedcl.resume(federation.out)


def test_a_simulated_run_is_not_overwritten(federation):
    fedcl.run(small(), federation.out)
    with pytest.raises(InputError, match="already holds a run"):
        federation.serve(small()).result(LONG_S)


def test_the_server_reads_no_data_and_simulates_no_links(federation, monkeypatch):
    scenario = small(network="3g", clients__dropout=0.9)
    sites = federation.join_all(scenario)
    monkeypatch.setattr(Source, "load", lambda *_: pytest.fail("the server read the data"))
    result = finish(federation.serve(scenario), *sites)
    assert outcomes(federation.out, 0) == ["merged"] * 4
    assert any("network, clients.dropout" in note for note in result.summary["notes"])


def test_a_serverless_strategy_is_refused(federation):
    with pytest.raises(InputError, match="has no server"):
        federation.serve(small(method="gossip")).result(LONG_S)
    with pytest.raises(InputError, match="has no server"):
        federation.site(small(method="gossip"), 0)
