"""Every registered method gives over gRPC what it gives in one process."""

import pytest

from fedcl.core.errors import InputError
from tests.server.interruptions import table
from tests.strategies.test_contract import CASES

IN_TURN = {"schedule": {"kind": "sync", "rounds_per_task": 2}, "clients.compute": {}}
"""Under `async` the real clock decides the order of the merges."""


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_grpc_gives_the_local_run(name, federation, matches_simulation, tmp_path):
    scenario = CASES[name].scenario(after=IN_TURN)
    if not scenario.strategy.topology.has_server:
        with pytest.raises(InputError, match="has no server"):
            federation.site(scenario, 0)
        return
    federation.run(scenario)
    outcomes = [row["outcome"] for row in table(federation.out, "rounds")]
    second = "skipped" if name in ("fedncm", "fed3r", "ranpac") else "merged"  # one upload a task
    assert (set(outcomes[::2]), set(outcomes[1::2])) == ({"merged"}, {second})
    matches_simulation(scenario)
    if name in ("pnn", "den", "gradmax"):  # so tensors changed their shapes on the way
        assert len({row["widths"] for row in table(tmp_path / "local", "growth")}) > 1
