"""Printing. Results go to standard output, all else to standard error, and text stays text."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    """A console for standard output or error that never reads text as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def can_ask() -> bool:
    """Whether someone is at a terminal to answer a question."""
    return bool(sys.stdin and sys.stdin.isatty())


def plain(value: Any, style: str = "") -> Text:
    """A value as literal text: no markup, and control characters shown instead of obeyed."""
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(value))
    encoding = console().encoding
    return Text(text.encode(encoding, "backslashreplace").decode(encoding), style)


def show(text: str = "", style: str = "") -> None:
    """A line of results. It is not wrapped, so that a path in it can be copied."""
    console().print(plain(text, style), soft_wrap=True)


def tell(text: str, label: str = "", style: str = "", to: Console | None = None) -> None:
    """Print a message on standard error, or on the console `to`, after an optional label."""
    line = Text.assemble((f"{label}: " if label else "", style), plain(text))
    (to or console(stderr=True)).print(line, soft_wrap=True)


def note(text: str, to: Console | None = None) -> None:
    """Print something that the user should know, and that does not stop the command."""
    tell(text, label="note", style="yellow", to=to)


def show_table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], numeric: Sequence[str] = ()
) -> None:
    """Print a table of results. The columns named in `numeric` are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(
            plain(name), justify="right" if name in numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)


def show_folder(folder: Path) -> None:
    """Print where the results are, and where their report is if there is one."""
    show(f"Folder: {folder}")
    if (report := folder / "report.html").is_file():
        show(f"Report: {report}")


class Notes(logging.Handler):
    """Prints the library's log records as notes, with users' text kept as text."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._said_of_data: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record, unless it is a warning about data that was printed already."""
        text = record.getMessage()
        if text in self._said_of_data:
            return
        if record.name.startswith("fedcl.data"):  # One command may read a file several times.
            self._said_of_data.add(text)
        note(text)
