import json

import pandas as pd
import pytest

from fedcl.core.errors import InputError
from fedcl.data.own import sites


@pytest.fixture
def uneven(frame):
    """Oslo lacks a month, a label and all values of a column. Zürich has a machine of its own."""
    oslo = frame.site == "Oslo"
    frame = frame.assign(pressure=frame.pressure.mask(oslo))
    frame.loc[(frame.site == "Zürich") & (frame.serial % 2 == 0), "machine"] = "drill"
    return frame[~(oslo & ((frame.state == "failing") | frame.date.str.startswith("2024-01")))]


@pytest.fixture
def meet(scenario_of):
    def meet(files, earlier=None, **options):
        summaries = {}
        for name, own in files.items():
            data = scenario_of(own, f"{name}.csv", **options).data
            summaries[name] = json.loads(json.dumps(sites.summarise(data, 0, name, earlier)))
        return json.loads(json.dumps(sites.agree(data, summaries, earlier)))

    return meet


@pytest.mark.parametrize(
    "tasks", ["column", {"kind": "column", "setting": "task"}, {"kind": "split", "count": 2}]
)
def test_sites_with_a_file_each_equal_the_pooled_simulation(uneven, meet, read, everything, tasks):
    options = {"validation_fraction": 0.2, "sections": {"tasks": tasks}}
    pooled = read(uneven, **options)
    files = dict(reversed(list(uneven.groupby("site"))))
    files["Zürich"] = (
        files["Zürich"].drop(columns="site").iloc[:, ::-1].to_csv(index=False, sep=";", decimal=",")
    )
    files["New York"] = uneven  # A site may have other sites' rows too.
    agreed, expected, catalogs = meet(files, **options), everything(pooled), []
    for name in files:
        streams = read(None, f"{name}.csv", agreed=agreed, site=name, **options)
        nothing = ([], [])
        assert everything(streams) == {
            k: v if k[0] == name else nothing for k, v in expected.items()
        }
        assert streams.catalog.tasks == pooled.catalog.tasks
        assert streams.catalog.record["scaling"] == pooled.catalog.record["scaling"]
        catalogs.append(streams.catalog)
    assert catalogs[0] == catalogs[1] == catalogs[2]


def test_a_summary_does_not_grow_with_the_rows(frame, scenario_of):
    def length(rows):
        return len(json.dumps(sites.summarise(scenario_of(rows).data, 0, "Oslo")))

    assert length(pd.concat([frame] * 20)) < 1.1 * length(frame)


@pytest.mark.parametrize(
    ("change", "key", "cause"),
    [
        (lambda f: f.drop(columns="serial"), "data.features", "'serial' is an input column at"),
        (lambda f: f.assign(machine=3), "data.categorical", "numbers at some sites"),
        (lambda f: f.assign(state=f.state.str.upper()), "data.match_case", "also spelled"),
    ],
)
def test_sites_that_cannot_agree_are_told_why(frame, meet, change, key, cause):
    files = dict(list(frame.groupby("site")))
    with pytest.raises(InputError, match=cause) as refusal:
        meet(files | {"Oslo": change(files["Oslo"])})
    assert refusal.value.key == key


def test_a_damaged_summary_and_a_changed_file_are_refused(frame, meet, scenario_of, read):
    data = scenario_of(frame).data
    summary = sites.summarise(data, 0, "Oslo")
    with pytest.raises(InputError, match="speaks of other clients"):
        sites.agree(data, {"Zürich": summary})
    summary["parts"]["Oslo"]["mean"].pop()
    with pytest.raises(InputError, match="moments do not fit"):
        sites.check(summary)
    with pytest.raises(InputError, match=r"changed since the run began: Oslo\.csv"):
        read(frame[1:], "Oslo.csv", agreed=meet({"Oslo": frame}), site="Oslo")


def test_added_rows_leave_the_earlier_ones_as_they_were(frame, read, everything):
    before = read(frame, validation_fraction=0.2)
    april = frame[:40].assign(date="2024-04-02", pressure=5000.0)
    april.loc[:15, ["site", "state", "machine"]] = "Aarau", "broken", "drill"
    grown = pd.concat([april, frame])
    after = read(grown, validation_fraction=0.2, agreed=before.catalog.record["agreement"])
    assert everything(after).items() >= everything(before).items()
    assert after.catalog.tasks[:3] == before.catalog.tasks
    assert after.catalog.output_names == (*before.catalog.output_names, "broken")
    assert after.roster.names == (*before.roster.names, "Aarau")
    again = read(None, validation_fraction=0.2, agreed=after.catalog.record["agreement"])
    assert again.catalog == after.catalog


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.assign(pressure=f.pressure.mask(f.serial == 70, 1)), r"2024-02 in t\.csv"),
        (lambda f: f.assign(state=f.state.mask(f.serial == 3, "odd")), "task 2024-01"),
        (lambda f: f.assign(machine=f.machine.mask(f.serial == 3, "odd")), "task 2024-01"),
        (lambda f: pd.concat([f, f[-1:]]), "task 2024-03"),
        (lambda f: f[60:], "task 2024-01"),
        (lambda f: pd.concat([f, f[:9].assign(date="2023-12-01")]), "only add later periods"),
    ],
)
def test_other_changes_cannot_extend_a_run(frame, read, change, cause):
    agreed = read(frame).catalog.record["agreement"]
    with pytest.raises(InputError, match=cause):
        read(change(frame), agreed=agreed)
