"""Rows that come late, early and wrong. Each row's `mark` is a number that no other row has."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from fedcl.core.errors import InputError
from fedcl.data.own import sites
from fedcl.data.own.disclosures import Disclosures
from fedcl.data.own.readiness import open_periods, real_periods
from fedcl.data.period_rules import PeriodRules
from fedcl.data.placements import Placements, beside
from fedcl.scenario.resolved import load_streams
from fedcl.sites.periods import agree, rows_added

SITES = ("east", "north", "south")


def export(site, month, rows=40, first=0, year=2026):
    place = sum(site.encode())
    draw = np.random.default_rng([place, year, month, first])
    numbers = np.arange(first, first + rows)
    return pd.DataFrame(
        {
            "site": site,
            "date": f"{year}-{month:02}",
            "mark": (place * 100 + (year - 1960) % 7 * 13 + month) * 100 + numbers + 0.5,
            "flow": draw.normal(size=rows).round(3),
            "state": np.array(["ok", "worn"])[numbers % 2],
        }
    )


def months(*numbers, sites=SITES):
    return pd.concat([export(s, m) for m in numbers for s in sites], ignore_index=True)


@pytest.fixture
def step(scenario_of):
    """Read a file as an extension does, after a run that has trained on the streams `before`."""

    def step(frames, before=None, **options):
        options = {"standardize": False, "features": ["mark", "flow"], "scale": "accept"} | options
        scenario = scenario_of(pd.concat(frames), **options)
        agreed = before and before.agreed
        for placements in agreed["placements"].values() if before else ():
            placements["trained"] = [task.name for task in before.catalog.tasks]
        return load_streams(scenario, agreed)

    return step


def where(streams):
    """By its mark, each row's task and side."""
    found = {}
    for number, task in enumerate(streams.catalog.tasks):
        for side in ("train", "test"):
            marks = streams.stored(streams.shares(number, side).rows)[:, 0]
            found |= dict.fromkeys(marks.tolist(), (task.name, side))
    return found


def tasks_of(streams, frame):
    found = where(streams)
    return {found.get(mark, (None,))[0] for mark in frame.mark}


def names(streams):
    return [task.name for task in streams.catalog.tasks]


@pytest.mark.parametrize(
    ("early", "said"),
    [
        (export("east", 3, rows=4), "row 242 is of period 2026-03"),
        (pd.concat([export(s, 3, rows=4) for s in SITES]), "only a sliver"),
        (export("east", 3, rows=1, year=2041), "row 242 is of period 2041-03"),
        (export("east", 3), "it has rows at east, and needs them at 2 clients"),
    ],
    ids=["a sliver", "a sliver everywhere", "a mistyped year", "one site of three"],
)
def test_a_period_that_is_not_ready_waits_and_blocks_nothing(early, said, step, caplog):
    first = step([months(1, 2), early])
    assert names(first) == ["2026-01", "2026-02"]
    assert tasks_of(first, early) == {None}
    assert said in caplog.text
    march = pd.concat([export(site, 3, first=50) for site in SITES])
    later = step([months(1, 2), early, march], first)
    assert names(later) == ["2026-01", "2026-02", "2026-03"]
    assert tasks_of(later, early) == ({None} if "2041" in said else {"2026-03"})


def test_a_period_without_a_quorum_is_trained_with_the_next(step):
    lone, stray = export("east", 2), export("north", 5, rows=1, year=1970)
    streams = step([months(1, 3), lone, stray])
    assert names(streams) == ["2026-01", "2026-03"]
    assert (tasks_of(streams, lone), tasks_of(streams, stray)) == ({"2026-03"}, {"2026-01"})
    assert "Period 2026-02 did not open" in streams.catalog.record["agreement"]["changes"][1]


def test_a_whole_month_in_the_wrong_year_blocks_no_later_one(step):
    wrong = [export(site, 2, year=2041) for site in SITES]
    later = step([months(1, 3), *wrong], step([months(1), *wrong]))
    assert names(later) == ["2026-01", "2041-02", "2026-03"]
    assert tasks_of(later, months(3)) == {"2026-03"}


def test_a_site_is_in_the_quorum_from_its_beginning_until_it_has_long_been_silent():
    def opened(**rows):
        counts = {s: {f"2026-{m:02}": 40 for m in found} for s, found in rows.items()}
        periods = open_periods(counts, (), (), PeriodRules(), dated=True).periods
        return [int(period[-2:]) for period in periods]

    assert opened(a=[1, 2, 3], b=[3], c=[3]) == [1, 2, 3]
    assert opened(a=[1, 2, 3, 4, 5], b=[1], c=[1]) == [1]
    assert opened(a=[1, 2, 3, 4, 5, 6], b=[1, 2, 3, 4], c=[1]) == [1, 2, 3, 4]
    assert opened(a=range(1, 7), b=range(1, 7), c=[1, 2, 3, 4], d=[1], e=[1]) == [*range(1, 7)]


def test_the_usual_rows_follow_a_lasting_change_and_not_one_export():
    sizes = dict(zip("abcdefghij", [400] * 3 + [50] * 7, strict=True))
    assert sorted(real_periods(sizes)) == list("abcghij")
    assert real_periods({"a": 60, "b": 600, "c": 60}) == {"a", "b", "c"}


def test_late_rows_a_late_site_and_a_new_sites_history_go_with_the_next_period(step):
    begun = [months(1), months(2, sites=SITES[1:])]
    first = step(begun)
    late = [export("north", 1, rows=15, first=50), export("east", 2), months(1, 2, sites=["west"])]
    waiting = step([*begun, *late], first)
    assert where(waiting) == where(first)
    assert waiting.roster.names == SITES
    later = step([*late, *begun, months(3)], waiting)
    assert where(later).items() >= where(first).items()
    assert tasks_of(later, pd.concat(late)) == {"2026-03"}
    assert later.roster.sizes[:, 2].tolist() == [32 + 32, 32 + 12, 32, 64]
    assert where(step([*late, *begun, months(3, 4)], later)).items() >= where(later).items()


@pytest.mark.parametrize("seed", range(3, 5))
@pytest.mark.parametrize("split", ["random", "time", "group"])
def test_no_row_changes_side(split, seed, step):
    draw = np.random.default_rng(seed)
    rows = months(1, 2)
    rows["date"] += [f"-{day:02}" for day in draw.integers(1, 29, len(rows))]
    rows["patient"] = rows.site + (rows.mark // 3).astype(str)
    options = {"split": split, "group": "patient" if split == "group" else None}
    first = step([rows], **options)
    erased = draw.random(len(rows)) < 0.1
    corrected = ~erased & (draw.random(len(rows)) < 0.1)
    edited = rows.assign(flow=rows.flow + corrected)[~erased]
    march = months(3).assign(patient=lambda f: f.mark.astype(str), date="2026-03-05")
    second = step([edited.sample(frac=1, random_state=seed), march], first, **options)
    before, after = where(first), where(second)
    assert all(after[mark] == before[mark] for mark in rows.mark[~erased & ~corrected])
    learned = [mark for mark in rows.mark[corrected] if before[mark][1] == "train"]
    assert {after[mark] for mark in learned} == {("2026-03", "train")}
    restored = where(step([rows, march], second, **options))
    assert all(restored[mark][1] == "train" for mark in before if before[mark][1] == "train")


def test_a_column_that_is_corrected_throughout_keeps_every_side(step):
    first = step([months(1)])
    after = where(step([months(1).assign(flow=lambda f: f.flow * 10), months(2)], first))
    moved = {"train": "2026-02", "test": "2026-01"}
    assert all(after[mark] == (moved[side], side) for mark, (_, side) in where(first).items())


def test_a_label_in_late_rows_is_recorded_and_learned(step):
    late = export("east", 1, rows=3, first=50).assign(state="broken")
    later = step([months(1, 2), late], step([months(1)]))
    assert later.catalog.record["labels"] == ["ok", "worn", "broken"]
    assert [task.outputs for task in later.catalog.tasks] == [(0, 1), (0, 1, 2)]
    assert tasks_of(later, late) == {"2026-02"}
    assert "Task 2026-02 brings the label 'broken'." in later.catalog.record["agreement"]["changes"]


def test_a_column_becomes_an_input_when_it_begins_to_vary(step):
    rows = months(1, 2).assign(flow=lambda f: f.flow.where(f.date > "2026-01", 7) * 1000)
    first = step([rows[rows.date == "2026-01"]], standardize=True)
    for streams in (step([rows], standardize=True), step([rows], first, standardize=True)):
        flows = [
            streams.fetch(found := streams.shares(task, "train").rows, found * 0 + task)[0][:, 1]
            for task in (0, 1)
        ]
        assert not flows[0].any()
        assert 0.1 < flows[1].std() < 1


PUBLIC = {
    "rows": 30,
    "labels": ["ok", "worn"],
    "calendar": {"first": "2026-01"},
    "ranges": {"mark": [0, 1e7], "flow": [-3, 3]},
}


@pytest.mark.parametrize(
    ("public", "late_task"),
    [(None, "2026-01"), (PUBLIC, "2026-01"), (PUBLIC | {"id": "mark"}, "2026-02")],
)
def test_in_a_private_simulation_no_row_is_in_two_tasks(public, late_task, step):
    options = {"public": public, "sections": {"privacy": {"unit": "example", "epsilon": 3}}}
    first = step([months(1)], **options)
    corrected = months(1).assign(flow=lambda f: f.flow + (f.index % 7 == 0))
    corrected.loc[[1, 2], "date"] = "2026-02"
    late = export("east", 1, rows=5, first=50)
    later = step([late, corrected, months(2), export("east", 3, rows=2)], first, **options)
    assert names(later) == ["2026-01", "2026-02"]
    assert (tasks_of(later, corrected), tasks_of(later, late)) == ({"2026-01"}, {late_task})
    assert where(first).items() <= where(later).items()


def test_files_may_name_their_columns_as_they_like_and_gain_others(step, tmp_path):
    (tmp_path / "exports").mkdir()

    def read(before=None, **options):
        return step([months(1)], before, path=str(tmp_path / "exports"), features=None, **options)

    months(1).to_csv(tmp_path / "exports/1.csv", index=False)
    first = read()
    february = months(2).assign(note=1.5, born="1970-01-31")
    february.rename(columns={"flow": "Flow_LPS"}).to_csv(tmp_path / "exports/2.csv", index=False)
    with pytest.raises(InputError, match=r"2\.csv has no column 'flow'.*data\.rename"):
        read(first)
    for streams in (read(first, rename={"*_lps": "flow"}), read(rename={"Flow LPS": "flow"})):
        assert streams.catalog.record["columns"] == ["flow", "mark"]
        assert streams.roster.sizes.tolist() == [[32, 32]] * 3
    with pytest.raises(InputError, match="both 'mark' and 'flow' would be called 'x'"):
        read(rename={"????": "x", "site": "site", "date": "date"})


def test_at_a_private_site_no_row_decides_the_side_of_another(scenario_of):
    def sides(rows):
        scenario = scenario_of(rows, public=PUBLIC)
        summary = sites.summarise(scenario.data, 0, "east")
        agreed = agree(scenario, {"east": summary}, None, now=date(2026, 2, 8)).agreement
        return where(load_streams(scenario, agreed, "east"))

    rows = export("east", 1, rows=1000)
    every = sides(rows)
    assert 160 < [side for _, side in every.values()].count("test") < 240
    assert sides(rows[::-3]).items() <= every.items()


@pytest.mark.slow
def test_rows_that_are_set_aside_wait_until_they_change(scenario_of):
    records = {site: Disclosures(placements=Placements()) for site in SITES}

    def meet(rows, earlier, **options):
        """The agreement, and east's rows under it. Every site then trains."""
        scenario = scenario_of(rows, features=["mark", "flow"], scale="accept")
        summaries = {}
        for site, told in records.items():
            tasks = [task["name"] for task in earlier["tasks"]] if earlier else []
            told.placements = told.placements.taken_back_to(tasks)
            summaries[site] = sites.summarise(scenario.data, 0, site, earlier, told)
        agreement = agree(scenario, summaries, earlier, **options).agreement
        for site, told in reversed(records.items()):
            agreed = beside(sites.common_part(agreement), {site: told.placements})
            streams = load_streams(scenario, agreed, site)
            told.placements = streams.placements[site].with_trained(names(streams))
        return agreement, streams

    def spoiled(rows):
        return rows.assign(flow=rows.flow + ((rows.site == "east") & (rows.date == "2026-02")))

    january, _ = meet(months(1), None)
    held_back, _ = meet(spoiled(months(1, 2)), january)
    aside = {"east": rows_added(held_back, january, "east")}
    february, streams = meet(spoiled(months(1, 2)), january, set_aside=aside)
    assert tasks_of(streams, export("east", 2)) == {None}
    march, streams = meet(spoiled(months(1, 2, 3)), february)
    assert tasks_of(streams, export("east", 2)) == {None}
    _, streams = meet(months(1, 2, 3, 4), march)
    assert tasks_of(streams, export("east", 2)) == {"2026-04"}
    assert tasks_of(streams, export("east", 1)) == {"2026-01"}


@pytest.mark.parametrize(
    ("column", "value", "cure"),
    [
        ("flow", -999, {"missing_values": [-999]}),
        ("flow", "off", {"missing_values": ["off"]}),
        ("flow", "inf", {"missing_values": ["inf"]}),
        ("state", "", {"missing": "drop"}),
        ("state", "OK", {"match_case": False}),
    ],
)
def test_the_cure_that_a_message_names_works_in_a_later_month(column, value, cure, step):
    rows = months(1, 2).assign(state=lambda f: f.state.str.title()).astype({"flow": object})
    first = step([rows[:120]])
    rows.loc[130, column] = value
    with pytest.raises(InputError, match=f"data.{next(iter(cure))}"):
        step([rows], first)
    later = step([rows], first, **cure)
    assert where(later).items() > where(first).items()
    assert later.catalog.record["labels"] == ["Ok", "Worn"]
