"""`fedcl report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcl.cli.terminal import show
from fedcl.core.errors import InputError


class Format(StrEnum):
    svg = "svg"
    pdf = "pdf"
    png = "png"


def command(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A run's or a comparison's folder.", show_default=False)
    ],
    figures: Annotated[
        list[Format] | None, Option(help="Also save each figure in this format. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the figures go. By default DIR/figures.")
    ] = None,
) -> None:
    """Make DIR/report.html again, and export its figures."""
    from fedcl.report import export_figures, write_report

    if out is not None and not figures:
        raise InputError("--out is where the figures go. Add --figures svg, pdf or png.")
    show(str(write_report(folder)))
    for format in dict.fromkeys(figures or ()):
        for path in export_figures(folder, format.value, out):
            show(str(path))
