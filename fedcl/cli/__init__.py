"""The `fedcl` command. To add a command, write its function and register it below.

A command imports the rest of fedcl inside its function, so that `--help` does not wait for torch.
"""

import atexit
import gc
import logging
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from fedcl.cli import (
    compare,
    deployment,
    describe,
    evaluate,
    export,
    init,
    listing,
    operation,
    predict,
    report,
    run,
    tune,
)
from fedcl.cli.terminal import Notes, tell
from fedcl.core.errors import InputError, RunError
from fedcl.core.machine import claim_process
from fedcl.core.out_of_memory import explaining_out_of_memory

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.run)
app.command("compare", cls=compare.MultiMethodCommand)(compare.command)
app.command("tune", cls=compare.MultiMethodCommand)(tune.command)
app.command("resume")(run.resume)
app.command("report")(report.command)
app.command("predict")(predict.command)
app.command("evaluate")(evaluate.command)
app.command("export")(export.command)
app.command("init")(init.command)
app.command("describe")(describe.command)
app.command("list")(listing.list_names)
app.command("schema")(listing.schema)
app.command("certs")(deployment.certs)
app.command("serve")(deployment.serve)
app.command("join")(deployment.join)
app.command("health")(operation.health)
app.command("status")(operation.status)
app.command("retire")(operation.retire)
app.command("forget")(operation.forget)
app.command("rollback")(operation.rollback)


def _version(asked: bool) -> None:
    if asked:
        print(f"fedcl {version('fedcl')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")


@app.callback()
def _fedcl(_: Annotated[bool, _VERSION] = False) -> None:
    """Federated continual learning from one scenario file. Try: fedcl run quickstart"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0 if it is done.

    Otherwise it is 1 for a failure, 2 for bad input, 3 if the new model was held back, and 130 for
    an interruption.
    """
    if arguments is None:
        # The process ends with this command. Python would then spend half a second looking for
        # garbage among the objects of torch and Flower.
        atexit.register(gc.freeze)
        claim_process()
    logger = logging.getLogger("fedcl")
    notes = Notes(logging.WARNING)
    logger.addHandler(notes)
    try:
        with explaining_out_of_memory():
            app(arguments, prog_name="fedcl")
    except SystemExit as stop:
        if stop.code == 130:
            tell("Interrupted.")
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except (InputError, RunError) as error:
        tell(str(error), label="error", style="bold red")
        return 2 if isinstance(error, InputError) else 1
    finally:
        logger.removeHandler(notes)
    return 0
