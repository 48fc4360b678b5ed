"""`fedcl forget`, against federations and simulations that never had the site."""

import csv
import hashlib
import json
import os
import shutil
from itertools import count

import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.results import RunFolder
from fedcl.results.events import read_events, record_event
from fedcl.server import forgetting
from tests.server.interruptions import Crash, contents
from tests.sites.hospitals import COLUMNS, visits
from tests.sites.months import NAMES, swapped
from tests.sites.rig import LONG_S, finish

REMEMBERING = {
    "method": "fedcurv",
    "training.batch_size": 16,
    "training.momentum": 0.5,
    "training.optimizer_state": "run",
}
"""A site that starts from a wrong state, or has a wrong number, changes the result."""
RARE = "quarantined"


def peculiar(rows):
    """Older patients than any other site's, and a label that no other site has."""
    return [
        [*row[:2], row[2] + 20, *row[3:-1], RARE if at % 3 == 0 else row[-1]]
        for at, row in enumerate(rows)
    ]


def play(months, names, **options):
    sites = [months.join(name, follow=False) for name in names]
    return finish(months.serve(follow=False, **options), *sites)


def simulate(months, names, last_month):
    """The same rows in a run of their own, which has never seen the forgotten site."""
    rows = [
        [name, *row] for name in names for m in range(last_month) for row in visits(name, m + 1)
    ]
    with (months.folder / "pooled.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["site", *COLUMNS], *rows])
    scenario = months.scenario("pooled.csv", **{"clients.count": len(names)})
    return fedcl.run(scenario, months.folder / "never", device="cpu").path


def digests(folder, pattern="*.safetensors"):
    return {hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob(pattern)}


def files_with(folder, text):
    return {name for name, data in contents(folder).items() if text.encode() in data}


def assert_as_if_never(months, names, last_month):
    never = simulate(months, names, last_month)
    months.assert_same_weights(never)
    found, expected = (json.loads((run / "data.json").read_text()) for run in (months.out, never))
    for key in ("scaling", "labels"):
        assert found[key] == expected[key]
    assert found["agreement"]["clients"] == list(names)
    for name in names:
        months.assert_same_weights(months.folder / f"site-{name}")
        assert not files_with(months.folder / f"site-{name}" / "models", RARE)


def forget(run, name):
    return main(["forget", str(run), name])


@pytest.fixture
def with_latecomer(months):
    """Three months, of which `abbey` has had a part in the last two."""
    months.settings = REMEMBERING
    months.export(1)
    play(months, NAMES)
    for month in (2, 3):
        months.export(month)
        months.export(month, "abbey", edit=peculiar)
        months.settings = REMEMBERING | {"clients.count": 4}
        play(months, [*NAMES, "abbey"], extend=True)
    return months


@pytest.mark.slow
def test_the_others_play_again_from_before_the_site_came(with_latecomer):
    months = with_latecomer
    out = months.out
    untouched = digests(out / "earlier/000002")
    touched = digests(out) - untouched
    assert files_with(out, RARE)
    assert forget(out, "abbey") == 0
    assert digests(out) == untouched and touched
    assert not files_with(out, RARE)
    assert files_with(out, "abbey") == {"events.csv", "forgotten.json", "retired.json"}
    assert [event["event"] for event in read_events(out) if "abbey" in str(event)] == ["forgotten"]

    turned_away = months.join("abbey", follow=False)
    play(months, NAMES)
    with pytest.raises(InputError, match="turned this site away"):
        turned_away.result(LONG_S)
    assert_as_if_never(months, NAMES, 3)
    assert main(["retire", str(out), "abbey", "--undo"]) == 2


@pytest.mark.slow
def test_a_following_server_starts_over_by_itself_without_a_site_of_the_first_month(months):
    months.settings = REMEMBERING
    others = NAMES[1:]
    months.serve()
    for month in (1, 2):
        months.export(month, *others)
        months.export(month, "east", edit=peculiar)
        if month == 1:
            east, *_ = [months.join(name) for name in NAMES]
        months.until_trained(f"2026-0{month}")
    folders = [months.out, *(months.folder / f"site-{name}" for name in others)]
    touched = set().union(*map(digests, folders))
    assert forget(months.out, "east") == 0
    months.until(lambda: months.events("forgotten"))
    months.until_trained("2026-02")
    with pytest.raises(InputError, match="turned this site away"):
        east.result(LONG_S)
    assert_as_if_never(months, others, 2)
    assert not files_with(months.out, RARE)
    assert touched.isdisjoint(set().union(*map(digests, folders)))


@pytest.mark.slow
def test_a_touched_model_goes_even_if_it_is_far_better(months):
    months.export(1, "east", edit=lambda rows: [row for _ in range(20) for row in rows])
    months.export(1, "north")
    months.export(1, "south", edit=lambda rows: [row for _ in range(5) for row in swapped(rows)])
    play(months, NAMES)
    before = fedcl.load_run(months.out).table("metrics").set_index("client")["final"]
    assert forget(months.out, "east") == 0
    after = play(months, NAMES[1:]).table("metrics").set_index("client")["final"]
    assert after["north"] < before["north"] - 0.4
    months.assert_same_weights(months.folder / "site-north")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["abbey", "east"])
def test_a_crash_at_any_step_ends_as_no_crash_does(with_latecomer, name, tmp_path, monkeypatch):
    def outcome(run):
        events = [(event["event"], event["client"]) for event in read_events(run)]
        return events, {n: data for n, data in contents(run).items() if n != "events.csv"}

    whole = shutil.copytree(with_latecomer.out, tmp_path / "whole")
    forgetting.forget(whole, name, str)
    for fatal in count():
        run = shutil.copytree(with_latecomer.out, tmp_path / f"crash-{fatal}")
        steps = count()

        def or_crash(operation, steps=steps, fatal=fatal):
            def step(*arguments, **options):
                if next(steps) >= fatal:  # A killed process does not tidy up either.
                    raise Crash
                return operation(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for operation in ("rename", "replace", "unlink", "rmdir", "link", "truncate"):
                patch.setattr(os, operation, or_crash(getattr(os, operation)))
            try:
                forgetting.forget(run, name, str)
                break
            except Crash:
                pass
        forgetting.forget(run, name, str)
        assert outcome(run) == outcome(whole), fatal
        shutil.rmtree(run)
    assert fatal > 20


@pytest.fixture
def stored(tmp_path):
    """What `forget` reads of a deployment's folder before it changes anything."""

    def write(**scenario):
        with RunFolder(tmp_path).claim() as folder:
            folder.write_json("sites.json", {"run": "a", "untold": []})
            folder.write_json("data.json", {"agreement": {"clients": ["east", "north"]}})
            settings = {"clients": {"partition": {"kind": "column"}}} | scenario
            folder.write_json("scenario.yaml", settings)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("scenario", "name", "message"),
    [
        ({}, "East", "Did you mean 'east'"),
        ({"privacy": {"epsilon": 1}}, "east", "a second time"),
        ({"secure_aggregation": True}, "east", "secure sums"),
        ({"clients": {"partition": {"kind": "iid"}}}, "east", "no rows of their own"),
    ],
)
def test_a_refusal_changes_nothing(stored, scenario, name, message):
    run = stored(**scenario)
    before = contents(run)
    with pytest.raises(InputError, match=message):
        forgetting.forget(run, name, str)
    assert contents(run) == before


def test_a_simulation_and_the_last_site_are_refused(stored):
    run = stored()
    forgetting.forget(run, "east", str)
    with pytest.raises(InputError, match="no other site is left"):
        forgetting.forget(run, "north", str)
    (run / "sites.json").rename(run / "scenario.yaml")
    with pytest.raises(InputError, match="simulation"):
        forgetting.forget(run, "north", str)


def test_a_users_own_files_are_named_and_kept_and_exported_figures_go(stored):
    run = stored()
    (run / "minutes.txt").write_text("mine")
    (run / "figures").mkdir()
    (run / "figures/clients.svg").write_text("east")
    record_event(run, 0, "data_changed", "", "east has lost 31 rows.")
    said = []
    forgetting.forget(run, "east", said.append)
    assert "minutes.txt" in said[-1] and (run / "minutes.txt").read_text() == "mine"
    assert not (run / "figures").exists()
    assert [event["event"] for event in read_events(run)] == ["forgotten"]


def test_the_other_sites_faulty_rows_stay_set_aside(stored):
    run = stored()
    aside = {"east": {"2026-01": 5}, "north": {"2026-02": 7}}
    agreement = {"clients": ["east", "north"], "set_aside": aside}
    RunFolder(run).write_json("data.json", {"agreement": agreement})
    setbacks = [{"suspects": {"north": {"2026-03": 9}}}]
    RunFolder(run).write_json("sites.json", {"run": "a", "untold": [], "setbacks": setbacks})
    forgetting.forget(run, "east", str)
    assert forgetting.rows_set_aside(run) == {"north": {"2026-02": 7, "2026-03": 9}}
    assert forgetting.remaining(run) == ["north"]
