"""`fedcl resume`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fedcl.cli.arguments import Cohort, Device, Extend, Runtime
from fedcl.cli.progress import ProgressBar
from fedcl.cli.run import show_summary


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.", show_default=False)],
    extend: Extend = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    cohort: Cohort = None,
) -> None:
    """Go on with the run in DIR from its last checkpoint."""
    from fedcl.runtimes import resume

    with ProgressBar() as bar:
        result = resume(
            folder, extend=extend, device=device, runtime=runtime, cohort=cohort, watch=bar
        )
    show_summary(result.summary["name"], result.summary, folder)
