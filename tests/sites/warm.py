"""What every party would import or build first. The process that forks them does it once."""

import pandas  # noqa: F401
import prometheus_client  # noqa: F401
import pyarrow.csv  # noqa: F401

import fedcl.cli
import fedcl.data.own.loading
import fedcl.runtimes.flower
import fedcl.runtimes.grpc
from fedcl.scenario import portable

portable(fedcl.load_scenario({"data": {"kind": "files", "path": "none.csv", "label": "y"}}))
