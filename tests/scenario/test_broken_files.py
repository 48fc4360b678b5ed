"""Seeded damage to a good file. Whatever comes of it is described, or refused with its place."""

import random
import re

import pytest

from fedcl.cli import main

GOOD = """\
data: {kind: digits, validation_fraction: 0.1}
tasks:
  kind: split
  count: 2
clients:
  count: 3
  partition: {kind: dirichlet, alpha: 0.5}
  sampling: {per_round: 2}
model:
  hidden: [4, 4]
  freeze: fc1
strategy: {kind: fedprox, mu: 0.01}
learner: [ewc, stable-sgd]
training: {lr: 0.1, batch_size: 8}
schedule: {kind: sync, rounds_per_task: 2}
network:
  up: 5 Mbit/s
compression: {up: topk}
"""
VALUES = ["", "0", "-1", "1e99", "9" * 30, "99999", ".nan", "true", "x", "a:b", "[]", "[[1]]", "{}"]
VALUES += ["{kind: 1}", "{0: 1}", "*a", "!!set {}", '"\\0"', '"\\ud800"', "~x/y", "x" * 300 + ":y"]
MARKS = "\t\n \"'#&*!|>%@`:,-?[]{}\0\xa0\u201c\ufeff"


def another_value(text, draw):
    spot = draw.choice(list(re.finditer(r"(?<=: )[\w. /]+|(?<=: )[{\[].*", text)))
    return text[: spot.start()] + draw.choice(VALUES) + text[spot.end() :]


def stray_mark(text, draw):
    at = draw.randrange(len(text))
    return text[:at] + draw.choice(MARKS) + text[at + draw.randrange(2) :]


def lost_stretch(text, draw):
    at = draw.randrange(len(text))
    return text[:at] + text[at + draw.choice([1, 3, 20, 1000]) :]


@pytest.mark.parametrize("damage", [another_value, stray_mark, lost_stretch])
def test_a_broken_file_exits_2_with_its_line_or_key(tmp_path, capsys, monkeypatch, damage):
    monkeypatch.chdir(tmp_path)
    draw, refused = random.Random(0), 0
    for _ in range(40):
        text = damage(GOOD, draw)
        (tmp_path / "s.yaml").write_text(text, encoding="utf-8")
        status = main(["describe", "s.yaml", "--json"])
        said = capsys.readouterr().err
        if status != 0:
            refused += 1
            assert status == 2, text
            assert re.match(r"error: s\.yaml(:\d+: |: [\w.]+: )", said), (text, said)
    assert refused > 20
