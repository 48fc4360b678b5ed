"""The tests cannot pass by skipping, or by running out of time."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
TESTS = """
import time
import pytest

def test_listed():
    pytest.skip("there is no CUDA device")

def test_unlisted():
    pytest.skip("it is raining")

@pytest.mark.skipif(True, reason="needs Chromium")
def test_marked():
    pass

@pytest.mark.xfail
def test_excused():
    assert False

def test_data():
    pytest.skip("FEDCL_DATA does not hold mnist")

@pytest.mark.timeout(0.05)
def test_hung():
    time.sleep(60)
"""


def test_an_unlisted_skip_and_a_hang_fail(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('not_there')")
    environment = os.environ | {
        "FEDCL_STRICT_SKIPS": "1",
        "FEDCL_DATA": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    options = "-p tests.skips -p pytest_timeout --continue-on-collection-errors --junitxml=out.xml"
    command = [sys.executable, "-m", "pytest", *options.split()]
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 1
    cases = ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    assert {case.get("name"): case[0].tag for case in cases} == {
        "test_listed": "skipped",
        "test_unlisted": "failure",
        "test_marked": "error",
        "test_excused": "failure",
        "test_data": "failure",
        "test_hung": "failure",
        "test_whole": "error",
    }


def test_no_test_turns_an_exception_into_a_skip():
    found = [
        f"{file}:{node.lineno}"
        for file in (ROOT / "tests").rglob("*.py")
        for handler in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(handler, ast.ExceptHandler)
        for node in ast.walk(handler)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("skip", "xfail"))
    ]
    assert found == []
