"""Defaults under which a score means what it says: the split, the inputs and missing values."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedcl.core.errors import InputError

ALONE = {"columns": {}, "sections": {"clients": {"count": 1}}, "standardize": False}


def sides(streams, everything, column=0):
    """The values of one input column, by split."""
    found = {"train": [], "validation": [], "test": []}
    for (_, _, split), (x, _) in everything(streams).items():
        found[split] += [row[column] for row in x]
    return {split: sorted(values) for split, values in found.items()}


@pytest.fixture
def minutes():
    """A hundred minutes in shuffled rows. `a` is the minute, and a half."""
    when = pd.Timestamp("2024-03-13 11:10") + pd.to_timedelta(np.arange(100), "min")
    frame = pd.DataFrame({"when": when, "a": np.arange(100) + 0.5, "label": np.arange(100) % 2})
    return frame.sample(frac=1, random_state=0)


def parts(frame):
    names = ("year", "month", "day", "hour", "minute")
    return frame.assign(**{name: getattr(frame.when.dt, name) for name in names}).drop(
        columns="when"
    )


TIMES = {
    "found by itself": (lambda f: f, {}),
    "the task": (lambda f: f, {"task": "when"}),
    "twelve hours": (lambda f: f.assign(when=f.when.dt.strftime("%m/%d/%Y %I:%M %p")), {}),
    "with a zone": (lambda f: f.assign(when=f.when.dt.strftime("%Y-%m-%dT%H:%M:%S+01:00")), {}),
    "parts": (parts, {"time": ["year", "month", "day", "hour", "minute"]}),
    "date and clock": (
        lambda f: f.assign(day=f.when.dt.strftime("%d/%m/%Y"), when=f.when.dt.strftime("%H.%M.%S")),
        {"time": ["day", "when"]},
    ),
    "Unix": (lambda f: f.assign(ts=f.when.astype("datetime64[s]").astype(int), when=None), {}),
    "a spreadsheet's": (lambda f: f.assign(date=(45364 + f.a / 1440).round(8), when=None), {}),
    "a count": (lambda f: f.assign(when=f.a * 20), {"time": "when"}),
}


@pytest.mark.parametrize("how", TIMES)
def test_the_latest_rows_are_held_out(minutes, read, everything, how):
    change, keys = TIMES[how]
    streams = read(change(minutes), **ALONE, **keys, validation_fraction=0.25)
    assert streams.catalog.record["columns"] == ["a"]
    found = sides(streams, everything)
    assert [found[split][0] for split in ("train", "validation", "test")] == [0.5, 60.5, 80.5]
    assert [len(found[split]) for split in ("train", "validation", "test")] == [60, 20, 20]


def test_rows_of_one_time_stay_together(minutes, read, everything):
    days = minutes.assign(when=[f"2024-03-{1 + int(a) // 15:02}" for a in minutes.a])
    assert sides(read(days, **ALONE), everything)["test"][0] == 75.5  # two days, of 15 and 10 rows


def test_two_columns_of_dates_need_a_choice(minutes, read):
    with pytest.raises(InputError, match=r"data\.time: .*when, born"):
        read(minutes.assign(born="1970-01-31"), **ALONE)


@pytest.mark.parametrize("columns", [{}, {"client": "site"}, {"client": "site", "task": "date"}])
def test_no_patient_is_on_both_sides(frame, read, everything, columns):
    number = np.random.default_rng(1).integers(30, size=len(frame))
    frame = frame.assign(patient=[f"p{n}" for n in number], a=number + 0.5)
    keys = {"label": "state", "group": "patient", "features": "a", "validation_fraction": 0.2}
    found = sides(read(frame, columns=columns | keys, standardize=False), everything)
    train, validation, test = (set(values) for values in found.values())
    assert train and validation and test
    assert len(train | validation | test) == len(train) + len(validation) + len(test)


def test_a_test_file_may_not_share_a_group(frame, read, tmp_path):
    frame[:9].to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(InputError, match="is among the training rows too"):
        read(frame, group="machine", test_path=str(tmp_path / "test.csv"))


def test_ids_and_copies_of_the_label_are_no_inputs_unless_named(read):
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=200)
    frame = pd.DataFrame(
        {
            "n": np.arange(200),
            "shuffled": rng.permutation(200) + 1,
            "ticket": np.arange(200) ** 2,
            "PatientID": rng.integers(40, size=200),
            "code": 7 - 2 * label,
            "word": np.array(list("xyz"))[label],
            "hour": np.arange(200) % 24,
            "strong": label + rng.normal(0, 0.01, 200),
            "nearly": label,
            "label": label,
        }
    )
    frame.loc[199, "nearly"] = (label[-1] + 1) % 3
    assert read(frame, **ALONE).catalog.record["columns"] == ["hour", "nearly", "strong"]
    assert read(frame, **ALONE, features=["n", "code"]).catalog.record["columns"] == ["n", "code"]


def test_a_target_in_another_unit_is_no_input(read):
    celsius = np.random.default_rng(0).normal(20, 5, 100).round(1)
    noisy = celsius + np.random.default_rng(1).normal(0, 0.3, 100)
    frame = pd.DataFrame(
        {"c": celsius, "f": celsius * 1.8 + 32, "log": np.log(celsius), "a": noisy}
    )
    assert read(frame, **ALONE, target="c").catalog.record["columns"] == ["a"]


READINGS = np.random.default_rng(0).gamma(2, 200, 95).round()


@pytest.mark.parametrize("mark", [-999, -200, 9999999, -9999.9, 50000])
def test_a_mark_for_missing_is_named_and_then_settled(read, everything, mark):
    frame = pd.DataFrame({"a": [*READINGS, *[mark] * 5], "label": np.arange(100) % 2})
    with pytest.raises(
        InputError, match=rf"row 97, column 'a': {mark} .*missing_values to \[{mark}\]"
    ):
        read(frame, **ALONE)
    kept, filled = (sides(read(frame, **ALONE, missing_values=v), everything) for v in ([], [mark]))
    assert pytest.approx(mark) in kept["train"] + kept["test"]
    assert READINGS.min() <= min(filled["train"]) < max(filled["train"]) <= READINGS.max()


@pytest.mark.parametrize(
    "values",
    [
        [*READINGS + 5000, 0, 0, 0, 0, 0],
        [*range(5, 100), 99, 99, 3, 1, 2],
        [-1, 0, 1, 1] * 25,
        [*READINGS, 1, 2, 3, 4, 9e4],
    ],
    ids=["zeros", "an age of 99", "signs", "one outlier"],
)
def test_ordinary_extremes_are_values(read, values):
    frame = pd.DataFrame({"a": values, "label": np.arange(100) % 2})
    assert read(frame, **ALONE).roster.sizes.sum() == 80


@pytest.mark.parametrize("row", ["red,1.5,keep", "0.1,1.5,1"])
def test_a_file_without_a_header_loses_no_row(read, row):
    other = {"r": "blue,2.5,drop", "0": "0.2,2.5,0"}[row[0]]
    keys = ALONE | {"columns": {"label": "column3"}, "features": ["column1", "column2"]}
    held = read(f"{row}\n{other}\n" * 20, "t.data", **keys).describe()["clients"][0]["tasks"][0]
    assert (held["train"], held["test"]) == (32, 8)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [({"train": 4, "val": 2}, (8, 0, 4)), ({"Train": 4, "valid": 1, "test": 2}, (8, 2, 4))],
)
def test_folders_of_images_are_splits(read, tmp_path, folders, expected):
    for folder, count in folders.items():
        for label, n in np.ndindex(2, count):
            (path := tmp_path / "pictures" / folder / str(label)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), 200 * label + n).save(path / f"{n}.png")
    held = read(None, "pictures", **ALONE).describe()["clients"][0]["tasks"][0]
    assert (held["train"], held["validation"], held["test"]) == expected


def test_a_label_of_the_test_rows_alone_is_named(read, tmp_path, caplog):
    (tmp_path / "test.csv").write_text("a,y\n1,lo\n9,hi\n")
    read("a,y\n" + "1,lo\n5,mid\n" * 3, **ALONE, test_path=str(tmp_path / "test.csv"))
    assert "The label 'hi' is never trained on" in caplog.text


@pytest.mark.parametrize("path", ["sites", "sites/*.csv*"])
def test_a_folder_or_a_glob_is_one_table(frame, read, everything, tmp_path, path):
    (tmp_path / "sites").mkdir()
    for (site, own), suffix in zip(frame.groupby("site"), ("csv", "csv.gz", "csv"), strict=True):
        own.drop(columns="site").to_csv(tmp_path / f"sites/{site}.{suffix}", index=False)
    assert everything(read(None, path, client="file")) == everything(read(frame))
    frame.drop(columns=["site", "pressure"]).to_csv(tmp_path / "sites/Aarau.csv", index=False)
    with pytest.raises(InputError, match=r"Aarau\.csv has no column 'pressure'"):
        read(None, path, client="file")
