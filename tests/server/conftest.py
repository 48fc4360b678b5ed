from itertools import count

import pytest

import fedcl
from tests.server.federation import scenario


@pytest.fixture
def run(tmp_path):
    """Runs the small scenario with some sections changed, in tmp_path/0, tmp_path/1 and so on."""
    folders = count()

    def run(cohort=None, **sections):
        out = tmp_path / str(next(folders))
        return fedcl.run(scenario(**sections), out, device="cpu", cohort=cohort)

    return run


@pytest.fixture
def trace(tmp_path):
    def trace(*stretches):
        path = tmp_path / "trace.csv"
        path.write_text("client,start_s,end_s\n" + "".join(f"{s}\n" for s in stretches))
        return {"kind": "trace", "path": str(path)}

    return trace
