"""`fedcl report`: a folder's HTML report, and its figures as files."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from fedcl.cli.arguments import argument, option
from fedcl.cli.terminal import show
from fedcl.core.errors import InputError


class FigureFormat(StrEnum):
    """The file formats in which figures can be saved."""

    svg = "svg"
    pdf = "pdf"
    png = "png"


def command(
    folder: Annotated[Path, argument("DIR", "A run's, a comparison's or a site's folder.")],
    figures: Annotated[
        list[FigureFormat] | None,
        option(None, "Also save each figure in this format, as for a paper. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None, option("DIR", "Where the figures go. By default DIR/figures.")
    ] = None,
) -> None:
    """Write DIR/report.html again, as after an upgrade, and export its figures."""
    from fedcl.report import export_figures, write_report

    if out is not None and not figures:
        raise InputError("--out is where the figures go. Add --figures svg, pdf or png.")
    show(str(write_report(folder)))
    for format in dict.fromkeys(figures or ()):
        for path in export_figures(folder, format.value, out):
            show(str(path))
