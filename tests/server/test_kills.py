import json
import os
import signal
import subprocess
import sys

import pytest

from tests.server.interruptions import SCHEDULES, assert_same


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork only on Linux")
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_twenty_kills_change_no_bit_and_no_row(schedule, tmp_path, pytestconfig):
    ended = subprocess.run(
        [sys.executable, "-m", "tests.server.killing", schedule, tmp_path],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        check=True,
        timeout=600,
    )
    story = json.loads(ended.stdout)
    assert [life["code"] for life in story["lives"]] == [-signal.SIGKILL] * 20
    assert any(life["mid_save"] for life in story["lives"])
    assert story["reached"] > 8, "the killed lives never got past the first task"
    assert not any("damaged" in note for note in story["notes"])
    assert_same(tmp_path / "out", tmp_path / "whole")
