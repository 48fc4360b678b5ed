"""Under `data.public`, a row is encoded from itself and the scenario alone."""

import json
import math
from collections import Counter

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from fedcl.core.errors import InputError
from fedcl.data.own import sites

PUBLIC = {
    "rows": 20,
    "labels": [0, 1],
    "tasks": ["2024-01", "2024-02"],
    "ranges": {"age": [0, 100], "lab": [0, 10]},
    "categories": {"ward": ["Süd", "east", 1.5]},
}
HEADER = ["site", "date", "age", "lab", "ward", "state", "note"]
ODD = [
    *("", " ", "4,5", "1,234", "1.234", "1.234,5", "(5)", "5 mg", "NA", "-999", "inf", "1e400"),
    *("13/01/2024", "01/13/2024", "2041-01-01", "45300", "1704100000", "1e9999", "EAST", "North"),
    *('"open', '5"', "a;b|c", "age", "True", "1.0", "0", "٣", "é", 4.5, 1e300, 7, True),
]


@pytest.fixture
def encode(scenario_of):
    """Each row of a file, as its unscaled inputs, its label and its task."""

    def encode(content, name="t.csv", site="north", **options):
        data = scenario_of(content, name, **({"public": PUBLIC} | options)).data
        examples = data.load(0, None, site)
        inputs = np.nan_to_num(examples.inputs, nan=-1).tolist()
        tasks = examples.groupings["task"].codes if data.task else examples.labels * 0
        return list(zip(map(str, inputs), examples.labels.tolist(), tasks.tolist(), strict=True))

    return encode


def drawn_rows(draw):
    labs = [
        lambda: f"{draw.uniform(1, 9):.3f}",
        lambda: f"{draw.uniform(1, 9):.1f}".replace(".", ","),
        lambda: round(draw.uniform(1, 9), 3),
        lambda: "",
    ]
    lab = labs[draw.integers(len(labs))]
    dates = ["2024-0{m}-{d:02}", "{d}/0{m}/2024", "0{m}/{d}/2024", "{d}.{m}.2024 10:30"]
    date = str(draw.choice(dates))
    return [
        [
            "north",
            date.format(m=draw.integers(1, 3), d=draw.integers(1, 29)),
            int(draw.integers(20, 90)),
            lab(),
            ["Süd", "east", 1.5][draw.integers(3)],
            int(draw.integers(2)),
            "x",
        ]
        for _ in range(draw.integers(0, 25))
    ]


def odd_row(draw):
    row = ["north", "2024-01-20", 50, 5, "east", 1, "x"]
    for at in draw.choice(len(row), draw.integers(1, 3)):
        row[at] = ODD[draw.integers(len(ODD))]
    return [row, row, row, row[:3], [*row, "more"], HEADER][draw.integers(6)]


def save(path, rows, separator, odd=None):
    """The `odd` row of a text file is saved without quotes, and in another encoding."""
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (["Export"], HEADER, *rows):
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".jsonl":
        lines = (json.dumps(dict(zip(HEADER, row, strict=False))) for row in rows)
        path.write_text("\n".join(lines))
    else:
        lines = [
            separator.join(map(str, row)).encode("cp1252", "replace")
            if row is odd
            else separator.join(f'"{c}"' if "," in str(c) else str(c) for c in row).encode()
            for row in (["Export"], list(HEADER), *rows)
        ]
        path.write_bytes(b"\r\n".join(lines))


@pytest.mark.parametrize(("name", "draws"), [("t.csv", 80), ("t.jsonl", 25), ("t.xlsx", 25)])
def test_one_odd_row_changes_no_other_and_stops_nothing(name, draws, encode, tmp_path):
    compared = 0
    for seed in range(draws):
        draw = np.random.default_rng(seed)
        rows = drawn_rows(draw)
        odd = odd_row(draw)
        separator = str(draw.choice([",", ";", "\t"]))
        options = {
            "missing": str(draw.choice(["fill", "fill", "drop"])),
            "decimal": [None, None, ".", ","][draw.integers(4)],
            "date_format": [None, "%d/%m/%Y"][draw.integers(2)],
        }
        save(tmp_path / name, rows, separator)
        before = encode(None, name, **options)
        site = None if before and seed % 3 == 0 else "north"
        rows.insert(draw.integers(len(rows) + 1), odd)
        save(tmp_path / name, rows, separator, odd)
        after = encode(None, name, site, **options)
        assert after == before or before in (after[:n] + after[n + 1 :] for n in range(len(after)))
        compared += len(before)
    assert compared > 4 * draws


def table(*labs, separator=",", date="2024-01-20"):
    rows = [["north", date, "50", f'"{lab}"', "east", "1", "x"] for lab in labs]
    return "\n".join(separator.join(row) for row in [HEADER, *rows])


@pytest.mark.parametrize(
    ("separator", "decimal", "expected"),
    [
        (",", None, [1.234, -1, 4.5, 1234.5, -5, -1]),
        (";", None, [-1, -1, 4.5, 1234.5, -5, -1]),
        (";", ".", [1.234, 1234, -1, -1, -5, -1]),
        (",", ",", [1234, 1.234, 4.5, 1234.5, -5, -1]),
    ],
)
def test_the_decimal_mark_is_declared_or_shown_by_the_cell(
    separator, decimal, expected, encode, caplog
):
    text = table("1.234", "1,234", "4,5", "1.234,5", "(5)", "1e30", separator=separator)
    rows = encode(text, decimal=decimal)
    assert [json.loads(inputs)[1] for inputs, _, _ in rows] == expected
    assert ("data.decimal settles" in caplog.text) == (decimal != ",")
    assert "row 7, column 'lab': '1e30' is far outside" in caplog.text


def test_a_date_that_could_be_two_is_declared_or_left_out_by_name(encode, caplog):
    text = table(1, date="01/02/2024")
    assert encode(text) == []
    assert "row 2, column 'date': '01/02/2024' is no date, or may have the day" in caplog.text
    assert [task for *_, task in encode(text, date_format="%d/%m/%Y")] == [1]
    assert [task for *_, task in encode(text, date_format="%m/%d/%Y")] == [0]
    with pytest.raises(InputError, match=r"row 2, column 'date'.*data\.date_format"):
        encode(text, missing="refuse")


def test_a_row_of_another_client_is_never_left_out_in_silence(encode, caplog):
    text = table(1, 2).replace("north", "North", 1)
    assert len(encode(text)) == 1
    assert "row 2, column 'site': 'North' is not 'north'" in caplog.text
    assert len(encode(text, match_case=False)) == 2


def test_the_types_of_a_parquet_file_do_not_matter(encode, tmp_path):
    frame = pd.DataFrame([["north", "2024-02-03", 50, 1.234, 1.5, 1, "x"]] * 2, columns=HEADER)
    expected = [(str([50.0, 1.234, 0.0, 0.0, 1.0]), 1, 1)] * 2
    dated = frame.assign(date=pd.to_datetime(frame.date), state=[1.0, 1.0])
    for variant in (frame, frame.astype(str), dated):
        variant.to_parquet(tmp_path / "t.parquet")
        assert encode(None, "t.parquet") == expected


def test_a_site_without_a_usable_row_goes_on_and_a_wrong_header_does_not(scenario_of, read, caplog):
    data = scenario_of(table(), public=PUBLIC).data
    agreed = sites.agree(data, {"north": sites.summarise(data, 0, "north")})
    streams = read(None, public=PUBLIC, agreed=agreed, site="north")
    assert streams.roster.sizes.tolist() == [[0, 0]]
    assert "has no row that this client can train on" in caplog.text
    with pytest.raises(InputError, match="no column 'lab'"):
        read(table(1).replace("lab", "lap"), public=PUBLIC, agreed=agreed, site="north")


def test_test_rows_are_read_by_their_own_header_and_are_not_trained_on(scenario_of, tmp_path):
    (tmp_path / "held.csv").write_text(table("4,5", separator=";"))
    data = scenario_of(table("1.234"), public=PUBLIC, test_path=str(tmp_path / "held.csv")).data
    examples = data.load(0, None, "north")
    assert examples.inputs[:, 1].tolist() == [1.234, 4.5]
    assert examples.is_test.tolist() == [False, True]


PICTURES = {"public": {"rows": 5, "labels": [0, 1], "shape": [1, 2, 2]}, "columns": {}}


@pytest.mark.parametrize("odd", ["0/deeper/a.png", "a.png", "train/1/a.png", "2/a.png", "1/z.png"])
def test_one_odd_image_changes_no_other(odd, encode, tmp_path):
    def save_image(name, image):
        path = tmp_path / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)

    for label in (0, 1):
        save_image(f"{label}/a.png", Image.new("L", (2, 2), 10 + label))
    save_image(odd, Image.new("RGB", (9, 5), "white"))
    (tmp_path / "images/1/broken.png").write_text("not an image")
    expected = [(str([[[10 + label] * 2] * 2]), label, 0) for label in (0, 1)]
    if odd in ("train/1/a.png", "1/z.png"):
        expected.append((str([[[255] * 2] * 2]), 1, 0))
    assert Counter(encode(None, "images", client="site", **PICTURES)) == Counter(expected)


def test_a_row_that_is_not_one_hot_is_left_out_alone(encode, tmp_path):
    pixels = np.zeros((3, 1, 2, 2), np.uint8)
    np.savez(tmp_path / "t.npz", x=pixels, y=[[0, 1], [1, math.nan], [1, 0]])
    assert [label for _, label, _ in encode(None, "t.npz", client="site", **PICTURES)] == [1, 0]
