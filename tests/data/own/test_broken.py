"""Whatever is done to a file, it is read or refused. A crash fails the test."""

import io
import os
import random
import re

import numpy as np
import pytest

from fedcl.cli import main

CASES = int(os.environ.get("FEDCL_BROKEN_CASES", 25))
SCRAPS = [
    b"",
    b"\n",
    b"\r",
    b",",
    b";",
    b"\t",
    b'"',
    b"\0",
    b"\xff",
    b"\xfe\xff",
    b"\x81",
    b"NaN",
    b"-",
    b"1e999",
    b"1,5",
    b"1.234,5",
    b"9" * 400,
    b"31/02/2024",
    b"0000-00-00",
    b"site",
    b"(",
    b"%s",
    "\u0663\u00b2".encode(),
    b"\x1b[2J",
    b"0x1f",
    b"1_0",
    b"+.",
    b"Q1 2024",
    b"nan(1)",
]


def _as_bytes(frame, suffix):
    if suffix == "csv":
        return frame.to_csv(index=False).encode()
    file = io.BytesIO()
    if suffix == "npz":
        named = {name: frame[name].to_numpy(str) for name in ("site", "date", "state")}
        np.savez_compressed(file, x=frame[["pressure", "serial"]].to_numpy(), **named)
    else:
        (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(file, index=False)
    return file.getvalue()


def _break_bytes(content, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([rng.randrange(len(content) + 1), rng.randrange(60)])
        scrap = rng.choice(SCRAPS)
        lost = rng.choice([0, 1, len(scrap), len(scrap), 30, len(content)])
        content = content[:at] + scrap + content[at + lost :]
    return content


def _break_cells(frame, rng):
    frame = frame[: rng.choice([0, 1, 2, 5, 60, 60, 60])].astype(str)
    for _ in range(rng.randint(1, 3)):
        rows = slice(rng.randrange(5), None, rng.choice([1, 2, 100]))
        frame.iloc[rows, rng.randrange(6)] = rng.choice(SCRAPS).decode("latin-1")
    return frame.to_csv(index=False, sep=rng.choice(",;"), escapechar="\\").encode()


@pytest.mark.parametrize(
    "kind", ["cells.csv", "bytes.csv", "bytes.xlsx", "bytes.parquet", "bytes.npz"]
)
def test_a_broken_file_is_read_or_refused_with_its_place(frame, tmp_path, capsys, kind):
    frame, scenario = frame[::3], tmp_path / "s.yaml"
    keys = f"kind: files, path: {kind}, label: state, client: site, task: date, period: month"
    scenario.write_text(f"data: {{{keys}}}\nmodel: {{hidden: [2]}}")
    whole, refused = _as_bytes(frame, kind.partition(".")[2]), 0
    for seed in range(CASES):
        rng = random.Random(seed)
        broken = _break_cells(frame, rng) if kind == "cells.csv" else _break_bytes(whole, rng)
        (tmp_path / kind).write_bytes(broken)
        status = main(["describe", str(scenario), "--json"])
        error = capsys.readouterr().err.partition("error: ")[2]
        assert status in (0, 2), seed
        if status:
            refused += 1
            assert kind in error, (seed, error)
            assert re.search(r"row \d+|data\.\w+", error), (seed, error)
    assert refused > CASES / 3
