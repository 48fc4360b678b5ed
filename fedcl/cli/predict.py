"""`fedcl predict`: a trained model's answers for new rows, as CSV."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fedcl.cli import arguments
from fedcl.cli.arguments import argument, data_settings, option
from fedcl.cli.terminal import note, tell
from fedcl.core.errors import InputError
from fedcl.core.machine import importing_for_good

if TYPE_CHECKING:
    from fedcl.inference.predictions import Predictions
    from fedcl.inference.trained import TrainedRun

_CELLS_AT_ONCE = 1 << 17
_MOST_VERSIONS = 5

ModelFolder = Annotated[Path, argument("DIR", "A run folder, or a site's state folder.")]
RowsFile = Annotated[Path, argument("FILE", "A table, an .npz, an image or a folder of them.")]
RowsClient = Annotated[
    str | None, option("NAME", "Use this client's model for all rows. By default each row's own.")
]
RowsTask = Annotated[
    str | None, option("NAME", "Treat all rows as this task. By default each row's own.")
]


def command(
    *,
    folder: ModelFolder,
    file: RowsFile,
    client: RowsClient = None,
    task: RowsTask = None,
    probabilities: Annotated[
        bool, option(None, "Add a column with the probability of each label.", "--probabilities")
    ] = False,
    out: Annotated[Path | None, option("FILE", "Write a new CSV file, or .npz of masks.")] = None,
    settings: arguments.DataSettings = None,
    trust_code: arguments.TrustCode = False,
) -> None:
    """Predict the label or target of each row of FILE with the model trained in DIR. Prints CSV."""
    with importing_for_good():
        from fedcl.inference.predictions import predict, predict_arrays
        from fedcl.inference.trained import TrainedRun

    run = TrainedRun(folder, data_settings(settings), trust_code=trust_code)
    objective = run.layout.objective
    if objective.predicts_arrays and (probabilities or not out or out.suffix.lower() != ".npz"):
        cause = "this model gives each row an array, such as a mask"
        raise InputError(f"{cause}. Write them with --out FILE.npz, and no --probabilities.")
    with naming_the_option():
        if objective.predicts_arrays:
            arrays = predict_arrays(run, file, client, task)
            versions = arrays["model_version"].tolist()
            content = _as_npz(arrays)
        else:
            found = predict(run, file, client, task)
            versions = found.versions
            content = _as_csv(run, found, probabilities)
    tell(f"Model: {some_versions(versions)}")
    if run.scenario.privacy and (said := _privacy_statement(run.path)):
        note(said)
    if out is None:
        sys.stdout.flush()
        sys.stdout.buffer.writelines(content)
        return
    try:
        _write_whole(out, content)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def _as_csv(run: "TrainedRun", found: "Predictions", probabilities: bool) -> Iterator[bytes]:
    objective = run.layout.objective
    columns, cells = objective.prediction_table(found.blocks, found.names, probabilities)
    each_row = zip(found.rows, found.known, cells, found.versions, strict=True)
    rows = (
        (row, *(row_cells if known else [None] * len(row_cells)), version)
        for row, known, row_cells, version in each_row
    )
    return _encoded(["row", *columns, "model_version"], rows)


def _as_npz(arrays: dict[str, Any]) -> Iterator[bytes]:
    import numpy as np

    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    yield content.getvalue()


@contextmanager
def naming_the_option() -> Iterator[None]:
    """A cure that names a key of `data` is given to these commands as an option."""
    try:
        yield
    except InputError as error:
        names_a_key = error.key.startswith("data.") and error.key != "data.path"
        if not (names_a_key or "data." in error.message):
            raise
        hint = "This command takes such a key as --set data.KEY=VALUE."
        raise InputError(f"{error.message.rstrip('.')}. {hint}", error.key) from None


def some_versions(versions: Iterable[str | None]) -> str:
    """The first few of the versions that have answered, as text."""
    distinct = [version for version in dict.fromkeys(versions) if version]
    more = len(distinct) - _MOST_VERSIONS
    return ", ".join(distinct[:_MOST_VERSIONS]) + (f" and {more:,} more" if more > 0 else "")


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
