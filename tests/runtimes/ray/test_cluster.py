import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import fedcl
from fedcl.scenario import dump_scenario
from tests.server.interruptions import assert_same, stateful

HERE = Path(__file__).parent
APART = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def obstacle():
    if not find_spec("ray"):
        return "Ray is not installed"
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"there is no {missing[0]} to make network namespaces with"
    trial = "ip link add name one type veth peer name two && mount -t tmpfs none /mnt"
    ended = subprocess.run([*APART, "sh", "-c", trial], capture_output=True, text=True)
    return ended.returncode and f"network namespaces are not allowed here: {ended.stderr}"


@pytest.mark.slow
def test_two_nodes_give_the_local_weights_and_ledger(tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    (base := tmp_path / "project").mkdir()
    shutil.copy(HERE / "mortal.py", base / "beside.py")
    # Large enough that Ray passes the messages through its object store.
    scenario = stateful(
        base=str(base),
        learner={"kind": "beside:Mortal", "folder": str(base)},
        model__hidden=[400],
        training__dtype="float64",
        clients__sampling="uniform",
    )
    (base / "mine.yaml").write_text(dump_scenario(scenario))
    command = [sys.executable, HERE / "nodes.py", base / "mine.yaml", tmp_path / "ray"]
    subprocess.run([*APART, *command], check=True, timeout=600)

    assert_same(tmp_path / "ray", fedcl.run(scenario, tmp_path / "local", device="cpu").path, 1e-8)
    summary = fedcl.load_run(tmp_path / "ray").summary
    assert summary["environment"]["workers"] == 2
    received = json.loads((tmp_path / "wire.json").read_text())["rx"]["bytes"]
    assert received > summary["communication"]["up_bytes"] / 2, "half the clients were over there"
