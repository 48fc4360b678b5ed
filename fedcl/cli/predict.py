"""`fedcl predict`: a trained model's answers for new rows, as CSV."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from fedcl.cli import arguments
from fedcl.cli.arguments import argument, data_settings, option
from fedcl.cli.terminal import note
from fedcl.core.errors import InputError

_CELLS_AT_ONCE = 1 << 17


def command(
    *,
    folder: Annotated[Path, argument("DIR", "A run folder, or a site's state folder.")],
    file: Annotated[Path, argument("FILE", "A table, an .npz, an image or a folder of them.")],
    client: Annotated[
        str | None,
        option("NAME", "Use this client's model for all rows. By default each row's own."),
    ] = None,
    task: Annotated[
        str | None, option("NAME", "Treat all rows as this task. By default each row's own.")
    ] = None,
    probabilities: Annotated[
        bool, option(None, "Add a column with the probability of each label.", "--probabilities")
    ] = False,
    out: Annotated[Path | None, option("FILE", "Write a new CSV file and print nothing.")] = None,
    settings: arguments.DataSettings = None,
    trust_code: arguments.TrustCode = False,
) -> None:
    """Predict the label or target of each row of FILE with the model trained in DIR. Prints CSV."""
    from fedcl.inference.predictions import predict
    from fedcl.inference.trained import TrainedRun

    run = TrainedRun(folder, data_settings(settings), trust_code=trust_code)
    found = predict(run, file, client, task)
    if run.scenario.privacy and (said := _privacy_statement(run.path)):
        note(said)
    objective = run.layout.objective
    columns, cells = objective.prediction_table(found.blocks, found.names, probabilities)
    header = ["row", *columns]
    rows = (
        (row, *(row_cells if known else [None] * len(row_cells)))
        for row, known, row_cells in zip(found.rows, found.known, cells, strict=True)
    )
    if out is None:
        sys.stdout.flush()
        sys.stdout.buffer.writelines(_encoded(header, rows))
        return
    try:
        _write_whole(out, _encoded(header, rows))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def _encoded(header: list[str], rows: Iterator[tuple[Any, ...]]) -> Iterator[bytes]:
    from fedcl.results.tables import encode_rows

    yield encode_rows([header], len(header))
    while some := list(islice(rows, max(1, _CELLS_AT_ONCE // len(header)))):
        yield encode_rows(some, len(header))


def _write_whole(out: Path, content: Iterator[bytes]) -> None:
    """Write a new file. One that is cut short is removed, so that it cannot pass for whole."""
    file = out.open("xb")
    try:
        with file:
            file.writelines(content)
    except BaseException:
        out.unlink()
        raise


def _privacy_statement(folder: Path) -> str | None:
    """A run's summary knows what was spent. A site's state folder has only its models to ask."""
    from fedcl.inference.saved import privacy_statement
    from fedcl.results import load_run
    from fedcl.results.privacy import statement

    if (folder / "summary.json").is_file():
        return statement(load_run(folder).summary["privacy"])
    return privacy_statement(folder)
