from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fedcl.core.errors import InputError
from fedcl.schedule.availability import Daily, FromTrace, Probability

THREE = SimpleNamespace(names=[0, 1, 2])
MANY = SimpleNamespace(names=list(range(4000)))


def look(waits, roster, now, seed=0):
    return waits(np.arange(len(roster.names)), now, np.random.default_rng(seed))


def traced(folder, text, encoding="utf-8"):
    (folder / "trace.csv").write_bytes(text.encode(encoding))
    return FromTrace(path=folder / "trace.csv").waits(THREE, 0)


def test_a_clients_chance_does_not_depend_on_who_else_is_idle():
    waits = Probability(p=0.25).waits(MANY, 0)
    online = look(waits, MANY, 0) == 0
    assert online.mean() == pytest.approx(0.25, abs=0.03)
    some = np.arange(5, 4000, 7)
    assert ((waits(some, 0, np.random.default_rng(0)) == 0) == online[some]).all()


def test_a_daily_client_is_online_for_its_stretch():
    waits = Daily(online="6 h").waits(MANY, 0)
    hours = np.stack([look(waits, MANY, 3600.0 * hour) for hour in range(48)])
    assert ((hours[:24] == 0).sum(0) == 6).all()
    assert (hours[0] == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(hours[:24], hours[24:], atol=1e-6)
    away = hours[0] > 3600
    np.testing.assert_allclose(hours[1][away], hours[0][away] - 3600)


def test_a_stretch_has_its_start_and_not_its_end(tmp_path):
    waits = traced(tmp_path, "client,start_s,end_s\n0,30,40\n0,10,20\n1,0,1 min\n")
    assert [look(waits, THREE, now).tolist() for now in (0, 10, 20, 60)] == [
        [10, 0, np.inf],
        [0, 0, np.inf],
        [10, 0, np.inf],
        [np.inf] * 3,
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("client,start_s,end_s\r\n1,2.5,9\r\n\r\n,,\r\n", "utf-8-sig"),
        ("client,start_s,end_s\r1,2.5,9\r", "utf-8"),
        ("client\tstart_s\tend_s\n1\t2.5\t9\n", "utf-16"),
        ("sep=;\nclient;start_s;end_s\n1;2,5;9\n", "utf-8"),
        ("Uptime, by site, in May\n\nEnd S,Start-S,Client,note\n9,2.5,1,new\n", "utf-8"),
        ("client,start_s,end_s\n1.0,2.5,9.0,\n", "utf-8"),
        ("client\tstart_s\tend_s\n1\t2,5 s\t9\n", "utf-8"),
        ("client,start_s,end_s,note\n1,2.5,9,été\n", "cp1252"),
    ],
)
def test_a_trace_as_spreadsheets_save_it(tmp_path, text, encoding):
    assert look(traced(tmp_path, text, encoding), THREE, 0).tolist() == [np.inf, 2.5, np.inf]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("client,start_s,end_s\n", "has a header and no rows"),
        ("client,start_s,end_s\n,,\n", "has a header and no rows"),
        ("client,start_s\n0,1\n", "has no column 'end_s'"),
        ("client,start_s,end_s\n\n7,0,1\n", "row 3, column 'client': there is no client '7'"),
        ("client,start_s,end_s\n0,5,5\n", "row 2, column 'end_s': it must be after"),
        ("client,start_s,end_s\n0,n/a,5\n", "row 2, column 'start_s': cannot read 'n/a'"),
        ("client,start_s,end_s\n0,0,86,400\n", "row 2: column 4 has a value, and no name"),
        ("client;start_s;end_s\n0;0;86.400\n", "'86.400' could be thousands"),
        ("client;start_s;end_s\n0;0;86.400 s\n", "'86.400 s' could be thousands"),
        ('client,start_s,end_s\n0,0,"86,400"\n', "'86,400' could be thousands"),
        ("client,start_s,end_s,end_s\n0,0,1,2\n", "two columns are called 'end_s'"),
    ],
)
def test_a_trace_that_cannot_be_trusted_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        traced(tmp_path, text)
    assert refusal.value.key == "clients.availability.path"


def test_a_workbook_names_clients_as_a_data_file_does(tmp_path):
    rows = {"client": ["Zu\u0308rich", "New  York"], "start_s": [2.125, "1 min"], "end_s": [9, 90]}
    pd.DataFrame(rows).to_excel(tmp_path / "trace.xlsx", index=False)
    sites = SimpleNamespace(names=["New York", "Zürich"])
    waits = FromTrace(path=tmp_path / "trace.xlsx").waits(sites, 0)
    assert look(waits, sites, 0).tolist() == [60, 2.125]


def test_a_duration_is_not_taken_for_its_count_of_milliseconds(tmp_path):
    rows = {"client": [0], "start_s": [0], "end_s": np.array([2000], "timedelta64[ms]")}
    pd.DataFrame(rows).to_parquet(tmp_path / "trace.parquet")
    with pytest.raises(InputError, match=r"column 'end_s': it holds duration\[ms\]"):
        FromTrace(path=tmp_path / "trace.parquet").waits(THREE, 0)


def test_a_missing_trace_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.csv"):
        FromTrace(path=tmp_path / "absent.csv").waits(THREE, 0)
