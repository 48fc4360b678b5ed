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
    frame.loc[(frame.site == "Zürich") & (frame.index % 2 == 0), "machine"] = "drill"
    return frame[~(oslo & ((frame.state == "failing") | frame.date.str.startswith("2024-01")))]


def with_april(files):
    april = [f"2024-04-{day:02}" for day in range(1, 16)]
    return {name: pd.concat([f, f[:15].assign(date=april)]) for name, f in files.items()}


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
    options = {"validation_fraction": 0.2, "categorical": "machine", "sections": {"tasks": tasks}}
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
        (lambda f: f.assign(machine=3), "data.features", "'machine' is an input column at Oslo"),
        (lambda f: f.assign(state=f.state.str.upper()), "data.match_case", "also spelled"),
    ],
)
def test_sites_that_cannot_agree_are_told_why(frame, meet, change, key, cause):
    files = dict(list(frame.groupby("site")))
    with pytest.raises(InputError, match=cause) as refusal:
        meet(files | {"Oslo": change(files["Oslo"])})
    assert refusal.value.key == key


def test_a_damaged_summary_is_refused(frame, scenario_of):
    data = scenario_of(frame).data
    summary = sites.summarise(data, 0, "Oslo")
    with pytest.raises(InputError, match="speaks of other clients"):
        sites.agree(data, {"Zürich": summary})
    summary["parts"]["Oslo"]["mean"].pop()
    with pytest.raises(InputError, match="moments do not fit"):
        sites.check(summary)


def test_added_rows_leave_the_earlier_ones_as_they_were(frame, read, everything):
    before = read(frame, validation_fraction=0.2)
    april = frame[:40].assign(date="2024-04-02", pressure=frame.pressure + 400)
    april.loc[:15, ["site", "state"]] = "Aarau", "broken"
    grown = pd.concat([april, frame])
    after = read(grown, validation_fraction=0.2, agreed=before.catalog.record["agreement"])
    assert everything(after).items() >= everything(before).items()
    assert after.catalog.tasks[:3] == before.catalog.tasks
    assert after.catalog.output_names == (*before.catalog.output_names, "broken")
    assert after.roster.names == (*before.roster.names, "Aarau")
    again = read(None, validation_fraction=0.2, agreed=after.catalog.record["agreement"])
    assert again.catalog == after.catalog


@pytest.mark.parametrize(
    ("change", "recorded"),
    [
        (lambda f, row: f.assign(pressure=f.pressure.mask(f.index == row, 990)), "were corrected"),
        (lambda f, row: f.drop(f.index[f.index >= row][:5]), "training rows fewer"),
        (lambda f, row: pd.concat([f, f.loc[[row] * 5]]), "training rows more"),
    ],
)
def test_changes_to_earlier_rows_go_on_the_record(frame, meet, change, recorded):
    files = dict(list(frame.groupby("site")))
    row = frame.index[(frame.site == "Oslo") & frame.date.str.startswith("2024-02")][0]
    agreed, oslo = meet(files), change(files["Oslo"], row)
    files["Oslo"] = oslo
    assert meet(files, agreed) == agreed
    extended = meet(with_april(files), agreed)
    [sentence] = extended["changes"]
    assert sentence.startswith("After task 2024-03, the rows of client Oslo in task 2024-02 ")
    assert recorded in sentence
    assert (extended["mean"], extended["labels"]) == (agreed["mean"], agreed["labels"])


def test_an_absent_site_keeps_its_place_and_a_new_month_waits(frame, meet, read, everything):
    files = dict(list(frame.groupby("site")))
    agreed = meet(files)
    before = everything(read(None, "Oslo.csv", agreed=agreed, site="Oslo"))
    grown = with_april(files)
    assert everything(read(grown["Oslo"], "Oslo.csv", agreed=agreed, site="Oslo")) == before
    extended = meet({name: grown[name] for name in ("Zürich", "New York")}, agreed)
    assert extended["clients"] == agreed["clients"]
    assert (extended["rows"]["Oslo"], extended["changes"]) == (agreed["rows"]["Oslo"], [])
    assert extended["rows"]["Zürich"]["2024-04"] == 12


def test_no_name_and_no_lone_value_leaves_a_site(frame, scenario_of):
    frame = frame.assign(site="Oslo", patient=[f"Person{n % 36}" for n in frame.index], lab=None)
    frame.loc[0, "lab"] = 7.123
    told = json.dumps(sites.summarise(scenario_of(frame, categorical="machine").data, 0, "Oslo"))
    assert "pump" in told
    assert "Person" not in told
    assert "7.12" not in told
    with pytest.raises(InputError, match=r"column 'patient'.*data\.categorical"):
        sites.summarise(scenario_of(frame, features=["patient"]).data, 0, "Oslo")


def test_a_column_in_another_unit_stops_its_site_alone(frame, meet, read):
    files = dict(list(frame.groupby("site")))
    wrong = files["Oslo"].assign(pressure=lambda f: f.pressure * 1000)
    agreed = meet(files | {"Oslo": wrong})
    assert agreed["mean"][0] == pytest.approx(1000, rel=0.05)
    read(None, "Zürich.csv", agreed=agreed, site="Zürich")
    with pytest.raises(InputError, match=r"data\.scale: the column 'pressure' is far outside"):
        read(None, "Oslo.csv", agreed=agreed, site="Oslo")
    april = pd.concat([files["Oslo"], wrong[:15].assign(date="2024-04-02")])
    with pytest.raises(InputError, match="'pressure' is far outside"):
        meet({"Oslo": april}, meet(files))
    accepted = meet(with_april(files) | {"Oslo": april}, meet(files), scale="accept")
    assert "2024-04" in accepted["rows"]["Oslo"]
    with pytest.raises(InputError, match="100 times as large at Oslo as at Zürich"):
        meet({"Oslo": wrong, "Zürich": files["Zürich"]})


def test_a_column_that_the_sites_drop_is_not_taken_for_a_change(frame, meet, read):
    frame = frame.assign(lab=frame.pressure.where(frame.index % 30 == 0))
    files = dict(list(frame.groupby("site")))
    agreed = meet(files)
    assert "lab" not in agreed["features"]
    grown = {name: pd.concat([f, f[:15].assign(date="2024-04-02")]) for name, f in files.items()}
    read(grown["Oslo"], "Oslo.csv", agreed=agreed, site="Oslo")
    assert meet(grown, agreed)["changes"] == []
