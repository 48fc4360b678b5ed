"""examples/flower, on a real SuperLink and two SuperNodes."""

import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from tests.sites.processes import Processes
from tests.sites.superlink import flwr_run

APP = Path(__file__).parents[2] / "examples" / "flower"


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the relay needs a POSIX shell")
def test_it_learns_both_tasks(tmp_path):
    with closing(Processes(tmp_path)) as processes:
        nodes = ["partition-id=0", "partition-id=1"]
        log = flwr_run(processes, tmp_path, APP, "rounds-per-task=1", nodes)
    found = re.search(r"accuracy (\S+), forgetting (\S+)", log)
    assert found, log
    # A model that kept only the second task would have at most (0.2 + 1) / 2.
    assert float(found[1]) > 0.8
    assert "left out" not in log
