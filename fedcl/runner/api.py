"""`fedcl.run` and `fedcl.resume`: the commands of the same names, from Python."""

import os
import re
import secrets
import time
from pathlib import Path

from fedcl.results import Result
from fedcl.runner.simulation import launch
from fedcl.runner.simulation import resume as resume_watched
from fedcl.runtimes.ray import RuntimeChoice
from fedcl.scenario import Overrides, ScenarioSource, located


def run(
    scenario: ScenarioSource,
    out: str | os.PathLike[str] | None = None,
    *,
    method: str | None = None,
    overrides: Overrides = (),
    seed: int | None = None,
    device: str = "auto",
    runtime: RuntimeChoice = "local",
    cohort: int | None = None,
) -> Result:
    """Run a scenario (a file, a shipped name, a mapping or a `Scenario`) and return its result.

    The run is written to `out`, by default a new folder under `runs/`. Bad input raises
    `InputError` before training, and a run that cannot go on raises `RunError`. `runtime` is
    `local`, `ray`, or a mapping such as `{"kind": "ray", "workers": 4, "gpus": 0.25}`.
    """
    with located(scenario, method=method, overrides=overrides, seed=seed) as checked:
        folder = choose_folder(out, checked.name)
        return launch(checked, folder, device=device, runtime=runtime, cohort=cohort)


def resume(
    path: str | os.PathLike[str],
    *,
    extend: ScenarioSource | None = None,
    device: str = "auto",
    runtime: RuntimeChoice = "local",
    cohort: int | None = None,
    trust_code: bool = False,
) -> Result:
    """Go on with the run in `path` from its last checkpoint.

    `extend` is a scenario that differs from the run's only by added tasks, rounds or clients.
    `trust_code` lets the run's own code run even if this user has not run it before.
    """
    return resume_watched(
        path, extend=extend, device=device, runtime=runtime, cohort=cohort, trust_code=trust_code
    )


def choose_folder(out: str | os.PathLike[str] | None, name: str) -> Path:
    """`out`, or else a new path directly under `runs/`, whatever characters `name` holds."""
    if out is not None:
        return Path(out).expanduser()
    slug = re.sub(r"\W+", "-", name)[:48].strip("-") or "run"
    # The random end keeps apart runs that start in the same second.
    return Path("runs", f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
