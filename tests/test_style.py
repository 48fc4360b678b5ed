"""The two habits of plain code that ruff has no rule for."""

import ast
from pathlib import Path

SOURCES = sorted((Path(__file__).parents[1] / "fedcl").rglob("*.py"))


def test_the_formatter_lays_out_every_line():
    assert SOURCES
    assert [path.name for path in SOURCES if "# fmt:" in path.read_text("utf-8")] == []


def test_a_variable_is_named_for_what_it_holds():
    vague = [
        f"{path.name}:{node.lineno}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if (isinstance(node, ast.Name) and node.id == "own")
        or (isinstance(node, ast.arg) and node.arg == "own")
    ]
    assert vague == []
