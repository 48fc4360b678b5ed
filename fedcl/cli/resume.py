"""`fedcl resume`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fedcl.cli.arguments import (
    Cohort,
    Device,
    Extend,
    RayAddress,
    RayCpus,
    RayGpus,
    RayWorkers,
    Runtime,
    TrustCode,
    runtime_choice,
)
from fedcl.cli.progress import ProgressBar
from fedcl.cli.run import show_summary


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.", show_default=False)],
    extend: Extend = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    ray_address: RayAddress = None,
    ray_workers: RayWorkers = None,
    ray_cpus: RayCpus = None,
    ray_gpus: RayGpus = None,
    cohort: Cohort = None,
    trust_code: TrustCode = False,
) -> None:
    """Go on with the run in DIR from its last checkpoint."""
    from fedcl.runner.simulation import resume

    where = runtime_choice(runtime, ray_address, ray_workers, ray_cpus, ray_gpus)
    with ProgressBar() as bar:
        result = resume(
            folder, extend=extend, device=device, runtime=where, cohort=cohort,
            trust_code=trust_code, watch=bar,
        )  # fmt: skip
    show_summary(result.summary["name"], result.summary, folder)
