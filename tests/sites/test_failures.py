"""Sites, servers and links that fail."""

import json
import shutil
import threading

import pytest

from fedcl.core.errors import InputError, RunError
from fedcl.runtimes import grpc
from fedcl.sites.server import rendezvous
from tests.server.interruptions import Crash, Watch, crash, table
from tests.sites.rig import (
    LONG_S,
    Proxy,
    finish,
    in_round,
    outcomes,
    round_of,
    small,
    tamper,
    until,
)

pytestmark = pytest.mark.slow


def dying(federation, scenario, client, round):
    return federation.join(tamper(federation.site(scenario, client), in_round(round, crash)))


def test_a_site_that_dies_before_its_reply_redoes_the_job(federation, matches_simulation):
    others, first = federation.join_all(small(), [0, 2]), dying(federation, small(), 1, 3)
    server = federation.serve(small())
    assert isinstance(first.exception(LONG_S), Crash)
    finish(server, *others, *federation.join_all(small(), [1]))
    matches_simulation(small())


def test_a_cut_link_loses_nothing_and_trains_nothing_twice(federation, matches_simulation):
    with Proxy(federation.port) as link:
        site, jobs = tamper(federation.site(small(), 1), in_round(2, link.cut)), []
        train = site.executor.worker.train
        site.executor.worker.train = lambda work: jobs.append(work[0][0].round) or train(work)
        sites = [federation.join(site, address=link.address), *federation.join_all(small(), [0, 2])]
        finish(federation.serve(small()), *sites)
    assert federation.log.notes.count("Client 1 has joined.") == 2
    assert jobs == [1, 2, 3, 4]
    matches_simulation(small())


@pytest.mark.parametrize("damaged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_server_behind_its_sites_gives_the_unbroken_run(damaged, federation, matches_simulation):
    scenario = small(schedule__rounds_per_task=5, checkpoint__every=3)
    sites = federation.join_all(scenario)
    assert isinstance(federation.serve(scenario, Watch({9: crash})).exception(LONG_S), Crash)
    assert len(list(federation.folder.glob("site-0/states/*"))) == 4  # of rounds 3, 6, 8 and 9
    if damaged:
        max(federation.out.glob("checkpoint/*/state.safetensors")).write_bytes(b"")
    finish(federation.serve(scenario), *sites)
    assert federation.log.began_at == (3 if damaged else 6)
    matches_simulation(scenario)


def test_an_async_server_sends_its_jobs_again_after_a_crash(federation):
    scenario = small(method="fedbuff", schedule__buffer=2, checkpoint__every=1)
    sites = federation.join_all(scenario)
    assert isinstance(federation.serve(scenario, Watch({3: crash})).exception(LONG_S), Crash)
    finish(federation.serve(scenario), *sites)
    assert [(r["round"], r["clients"]) for r in table(federation.out, "rounds")] == [
        (number, "2") for number in "1234"
    ]


@pytest.mark.parametrize("method", ["fedcurv", "fedasync"])
def test_the_run_goes_on_without_a_dead_site(method, federation):
    scenario = small(method=method, **({"schedule__quorum": 2} if method == "fedcurv" else {}))
    sites = federation.join_all(scenario, [0, 2])
    dying(federation, scenario, 1, 1)
    result = finish(federation.serve(scenario, timeout_s=0.5), *sites)
    assert outcomes(federation.out, 1) in (["dropped"], ["unfinished"])
    assert {row["outcome"] for row in table(federation.out, "rounds")} == {"merged"}
    last = {row["client"] for row in table(federation.out, "evaluations") if row["round"] == "4"}
    assert last == {"0", "2"} and result.summary["rounds"] == 4
    assert federation.log.said("have not reached client 1")


@pytest.mark.parametrize("quorum", [2, None])
def test_without_a_quorum_the_server_waits_and_uses_no_round(
    quorum, federation, matches_simulation
):
    scenario = small(schedule__quorum=quorum)
    sites = federation.join_all(scenario, [0])
    dead = [dying(federation, scenario, client, 3) for client in (1, 2)]
    server = federation.serve(scenario, timeout_s=0.2)
    until(lambda: federation.log.said("Round 3 waits for clients 1, 2: it needs 2 of 3"))
    assert all(isinstance(site.exception(LONG_S), Crash) for site in dead)
    finish(server, *sites, *federation.join_all(scenario, [1, 2]))
    matches_simulation(scenario)


def test_an_async_server_waits_for_a_majority_and_takes_its_jobs_back(federation):
    scenario = small(method="fedbuff", schedule__buffer=2)
    sites = federation.join_all(scenario, [0])
    dead = [dying(federation, scenario, client, 1) for client in (1, 2)]
    server = federation.serve(scenario, timeout_s=10 * LONG_S)
    until(lambda: federation.log.said("waits for clients 1, 2"))
    assert all(isinstance(site.exception(LONG_S), Crash) for site in dead)
    finish(server, *sites, *federation.join_all(scenario, [1, 2]))
    assert [row["clients"] for row in table(federation.out, "rounds")] == ["2"] * 4


def test_a_late_update_rolls_back(federation):
    scenario = small(schedule__over_selection=1.5, clients__sampling={"per_round": 2})
    go, starts = threading.Event(), []

    def late(asked, answer):
        if asked.header.kind == "train_request":
            starts.append(asked.header.start)
            go.wait(LONG_S)
        return answer

    def hold_back(asked, answer):  # so that client 2 is one of the two in round 2
        if round_of(asked) in (1, 2):
            until(lambda: len(starts) >= round_of(asked))
        return answer

    sites = [federation.join(tamper(federation.site(scenario, 2), late))]
    sites += [federation.join(tamper(federation.site(scenario, c), hold_back)) for c in (0, 1)]
    finish(federation.serve(scenario, Watch({1: go.set})), *sites)
    assert outcomes(federation.out, 2)[0] == "late"
    assert starts[:2] == [None, None]


def test_a_deadline_ends_the_wait_for_a_dead_site(federation):
    scenario = small(schedule__deadline="3 s", tasks__count=1)
    sites = federation.join_all(scenario, [0, 2])
    dying(federation, scenario, 1, 1)
    finish(federation.serve(scenario, timeout_s=10 * LONG_S), *sites)
    assert outcomes(federation.out, 1) == ["dropped"]


def test_a_run_begins_without_a_missing_site_which_can_join_later(federation, monkeypatch):
    wait, late = rendezvous.wait_with_reminders, federation.site(small(), 2)
    # The wait runs out as soon as the two are there, however slow they are.
    monkeypatch.setattr(
        rendezvous,
        "wait_with_reminders",
        lambda router, _, *rest: wait(router, lambda: len(router.presence.present) == 2, *rest),
    )

    def let_in():
        sites.append(federation.join(late))
        until(lambda: federation.log.said("Client 2 has joined"))

    sites = federation.join_all(small(), [0])
    sites.append(federation.join(tamper(federation.site(small(), 1), in_round(2, let_in))))
    server = federation.serve(small())
    server.result(LONG_S)
    finish(server, *sites)
    assert federation.log.said("Beginning without client 2")
    assert [row["clients"] for row in table(federation.out, "rounds")] == ["2", "2", "3", "3"]


def test_a_server_that_no_one_joins_gives_up(federation):
    with pytest.raises(RunError, match=r"waited 0\.1 s for clients 0, 1, 2"):
        federation.serve(small(), wait_s=0.1).result(LONG_S)
    federation.run(small(tasks__count=1))


def test_a_site_that_missed_the_end_gets_its_models(federation, matches_simulation, monkeypatch):
    scenario = small(evaluation__also=["local"])
    site = federation.site(scenario, 1)
    site._finish = lambda *_: crash()
    federation.join(site)
    sites = federation.join_all(scenario, [0, 2])
    finish(federation.serve(scenario, timeout_s=0.2), *sites)
    assert not (federation.folder / "site-1" / "clients").exists()
    sites = federation.join_all(scenario, [1])
    finish(federation.serve(scenario), *sites)
    matches_simulation(scenario)

    monkeypatch.setattr(grpc, "FINISHED_WAIT_S", 0.1)
    finish(federation.serve(scenario), *federation.join_all(scenario, [1]))


def test_a_site_that_has_lost_its_state_starts_afresh_on_the_record(federation):
    others, first = federation.join_all(small(), [0, 2]), dying(federation, small(), 1, 3)
    server = federation.serve(small())
    first.exception(LONG_S)
    shutil.rmtree(federation.folder / "site-1")
    events = finish(server, *others, *federation.join_all(small(), [1])).summary["sites"]["events"]
    assert outcomes(federation.out, 1) == ["merged"] * 4
    assert [(own["event"], own["client"], own["after_round"]) for own in events] == [
        (event, "1", 2) for event in ("cut_off", "returned", "started_afresh")
    ]


def test_a_state_folder_serves_one_client_of_one_run(federation):
    short = small(tasks__count=1, schedule__rounds_per_task=1)
    federation.run(short)
    used = federation.folder / "site-0"
    with pytest.raises(InputError, match="state of client 0, not 1"):
        federation.join(federation.site(short, 1, used)).result(LONG_S)
    with pytest.raises(InputError, match=r"would overwrite scenario\.yaml"):
        federation.join(federation.site(short, 1, federation.out)).result(LONG_S)

    owner = federation.folder / "site-1" / "site.json"
    assert json.loads(owner.read_text())["format"] == 2
    owner.write_text('{"format": 3}')
    with pytest.raises(InputError, match="site-1 has format 3, and this fedcl reads up to 2"):
        federation.join(federation.site(short, 1)).result(LONG_S)

    federation.out = federation.folder / "another"
    server = federation.serve(short)
    until(lambda: federation.log.said("Listening"))
    with pytest.raises(InputError, match="state of another run"):
        federation.join(federation.site(short, 0)).result(LONG_S)
    fresh = [federation.site(short, c, federation.folder / f"new-{c}") for c in range(3)]
    finish(server, *map(federation.join, fresh))
