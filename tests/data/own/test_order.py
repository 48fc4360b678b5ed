"""The order of rows: runs, ties, offsets from UTC, and the hours in which a series is closed."""

import numpy as np
import pandas as pd
import pytest

from fedcl.core.errors import InputError
from fedcl.data.own.unseen import read_unseen
from fedcl.migrations.compared_runs import is_split_otherwise

ALONE = {"columns": {}, "sections": {"clients": {"count": 1}}}
SERIES = ALONE | {"target": "level", "time": "when", "window": 2, "horizon": 1}


def held_out(streams, split="test"):
    return sorted(streams.rows(0, 0, split).tolist())


def as_formerly(streams):
    agreement = streams.catalog.record["agreement"]
    return {key: value for key, value in agreement.items() if key not in ("ordering", "closed")}


def recording(labels):
    walks = np.random.default_rng(3).normal(size=(len(labels), 3)).cumsum(0)
    return pd.DataFrame(walks.round(3), columns=["u", "v", "w"]).assign(label=labels)


def test_the_last_runs_of_a_recording_are_held_out(read):
    streams = read(recording(np.arange(1000) // 50 % 2), **ALONE, validation_fraction=0.25)
    assert held_out(streams) == list(range(800, 1000))
    assert held_out(streams, "validation") == list(range(600, 800))


def test_a_label_with_one_run_gives_up_its_end(read):
    streams = read(recording(np.arange(300) // 100), **ALONE)
    assert held_out(streams) == [row for row in range(300) if row % 100 >= 80]


def test_a_drifting_target_is_tested_on_its_last_rows(read):
    frame = recording(np.zeros(400)).drop(columns="label")
    assert held_out(read(frame, **ALONE, target="w")) == list(range(320, 400))


def test_each_client_is_judged_by_its_own_rows(read):
    frame = recording(np.arange(500) // 25 % 2)
    shuffled = frame.sample(frac=1, random_state=0)
    both = pd.concat([frame.assign(site="A"), shuffled.assign(site="B")])
    streams = read(both, columns={"client": "site"})
    at_random = read(both, columns={"client": "site"}, split="random")
    assert held_out(streams) == list(range(400, 500))
    assert streams.rows(1, 0, "test").tolist() == at_random.rows(1, 0, "test").tolist()


@pytest.mark.parametrize("by", [[], ["label"], ["u"], ["label", "v"]], ids=str)
@pytest.mark.parametrize("answer", ["label", "target"])
def test_a_shuffled_or_sorted_table_is_split_at_random(read, by, answer):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 3)).round(3), columns=["u", "v", "w"])
    level = frame.u + rng.normal(0, 0.2, 300)
    frame["label"] = level.round(3) if answer == "target" else (level > 0) * 1
    frame = frame.sort_values(by) if by else frame
    keys = ALONE | {answer: "label"}
    assert held_out(read(frame, **keys)) == held_out(read(frame, **keys, split="random"))


def test_declared_rows_do_not_decide_how_others_are_split(read, caplog):
    frame = recording(np.arange(400) // 20 % 2)
    keys = ALONE | {"public": {"rows": 400, "labels": [0, 1], "ranges": {"u": [-99, 99]}}}
    assert held_out(read(frame, **keys)) == held_out(read(frame, **keys, split="random"))
    assert "Set data.split: time" in caplog.text


def on_days(*sizes):
    days = np.repeat(np.arange(1, len(sizes) + 1), sizes)
    noise = np.random.default_rng(0).normal(size=len(days))
    dates = [f"2024-05-{day:02}" for day in days]
    return pd.DataFrame({"when": dates, "u": noise, "label": np.arange(len(days)) % 2})


@pytest.mark.parametrize(
    ("sizes", "by_day"),
    [((20, 175, 5), [0, 35, 5]), ((5, 195), [0, 40]), ((115, 80, 5), [0, 80, 5])],
)
def test_a_crowded_date_leaves_both_sides_enough_rows(read, sizes, by_day):
    days = np.repeat(np.arange(len(sizes)), sizes)
    assert np.bincount(days[held_out(read(on_days(*sizes), **ALONE))]).tolist() == by_day


def in_two_zones(east="+05:30", west="-04:00"):
    """Row n is of hour n in UTC. The last four hours look early on the western clock."""
    instants = pd.date_range("2024-05-01", periods=20, freq="h")
    local = [(t + pd.Timedelta("5.5h"), east) for t in instants[:16]]
    local += [(t - pd.Timedelta("4h"), west) for t in instants[16:]]
    when = [f"{t:%Y-%m-%d %H:%M:%S}{zone}" for t, zone in local]
    return pd.DataFrame({"when": when, "u": np.sin(np.arange(20)), "label": np.arange(20) % 2})


@pytest.mark.parametrize(
    "zones", [("+05:30", "-04:00"), (" +0530", "-04"), (" UTC+5:30", " GMT-4")]
)
@pytest.mark.parametrize("public", [None, {"rows": 20, "labels": [0, 1], "ranges": {"u": [-1, 1]}}])
def test_times_are_ordered_by_the_instant(read, zones, public):
    assert held_out(read(in_two_zones(*zones), **ALONE, public=public)) == [16, 17, 18, 19]


def test_a_range_of_hours_is_no_offset(read):
    frame = in_two_zones()
    frame["when"] = [f"2024-05-01 {hour:02}:00-{(hour + 1) % 24:02}:00" for hour in range(4, 24)]
    assert held_out(read(frame, **ALONE)) == [16, 17, 18, 19]


def readings(times):
    return pd.DataFrame({"when": times, "level": np.sin(np.arange(len(times)))})


def gaps(streams, rows):
    """Each gap, and the split, costs two of the windows that span three rows."""
    windows = sum(len(held_out(streams, split)) for split in ("train", "test"))
    return (rows - 2 - windows) / 2 - 1


WORKDAYS = pd.bdate_range("2024-01-01", periods=100)
DAYS = pd.date_range("2024-01-01", periods=100)
HOURS = pd.date_range("2024-03-04", periods=24 * 56, freq="h")
SHOP = HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17) & (HOURS.day_of_week < 5)]
CALENDARS = {
    "weekends": (WORKDAYS, 0),
    "a Wednesday off": (WORKDAYS.delete(12), 0),
    "a Friday and a Monday off": (WORKDAYS.delete([19, 20]), 0),
    "a lost week": (WORKDAYS.delete(range(20, 25)), 1),
    "a lost day of seven": (DAYS.delete(12), 1),
    "a lost weekend of many": (DAYS.delete([12, 13]), 1),
    "opening hours": (SHOP, 0),
    "a shop's holiday": (SHOP.delete(range(16, 24)), 0),
    "a shop's lost hour": (SHOP.delete(19), 1),
    "a shop's lost afternoon": (SHOP.delete([21, 22, 23]), 1),
    "summer time": (SHOP.tz_localize("Europe/Berlin"), 0),
    "the clock goes forward": (HOURS.tz_localize("UTC").tz_convert("Europe/Berlin"), 0),
    "three lost nights": (HOURS.delete([3, 27, 51]), 3),
    "months": (pd.date_range("2019-01-01", periods=50, freq="ME"), 0),
    "a lost month": (pd.date_range("2019-01-01", periods=50, freq="MS").delete(13), 1),
}


@pytest.mark.parametrize("case", CALENDARS)
def test_closings_are_no_gaps_and_outages_are(read, case):
    times, expected = CALENDARS[case]
    assert gaps(read(readings(times), **SERIES), len(times)) == expected


def test_a_few_rows_to_predict_have_the_runs_weekends(read, scenario_of):
    catalog = read(readings(WORKDAYS), **SERIES).catalog
    source = scenario_of(None, **SERIES).data
    assert read_unseen(source, catalog, readings(WORKDAYS[3:7]), ()).rows.tolist() == [1, 2, 3]


FORMER = {
    "runs": (recording(np.arange(400) // 20 % 2), ALONE, lambda rows: rows[0] < 50),
    "ties": (on_days(20, 175, 5), ALONE, lambda rows: rows == list(range(195, 200))),
    "offsets": (in_two_zones(), ALONE, lambda rows: rows == [12, 13, 14, 15]),
    "weekends": (readings(WORKDAYS), SERIES, lambda rows: len(rows) == 4 * 3),
}


@pytest.mark.parametrize("case", FORMER)
def test_a_stored_run_keeps_the_order_that_it_began_with(read, scenario_of, case):
    frame, keys, is_as_then = FORMER[case]
    agreed = as_formerly(read(frame, **keys))
    resumed = read(None, **keys, agreed=agreed)
    assert is_as_then(held_out(resumed))
    assert resumed.catalog.record["agreement"] == agreed
    assert is_split_otherwise(scenario_of(None, **keys).data, 0, {"agreement": agreed})


def test_a_stored_run_on_shuffled_rows_may_be_ranked_beside_new_ones(read, scenario_of, frame):
    record = {"agreement": as_formerly(read(frame))}
    assert not is_split_otherwise(scenario_of(None).data, 0, record)


@pytest.mark.parametrize(("step", "first"), [("7D", "2024-01"), ("MS", 2024), ("6h", "2024-01-01")])
def test_the_default_period_has_rows_to_hold_out(read, step, first):
    rows = readings(pd.date_range("2024-01-01", periods=24, freq=step))
    frame = pd.concat([rows.assign(site=site, u=rows.level**2) for site in "ABC"])
    keys = {"client": "site", "task": "when", "target": "level"}
    assert read(frame, columns=keys).catalog.tasks[0].name == first
    if step == "7D":
        with pytest.raises(InputError, match=r"data\.period: .*Make it longer"):
            read(None, columns=keys, period="day")
