"""`fedcl predict`: a trained model's answers for new rows, as CSV."""

import sys
from pathlib import Path
from typing import Annotated, Any

from fedcl.cli import arguments
from fedcl.cli.arguments import argument, data_settings, option
from fedcl.cli.terminal import note
from fedcl.core.errors import InputError


def command(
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
    from fedcl.results.tables import encode_rows

    run = TrainedRun(folder, data_settings(settings), trust_code=trust_code)
    found = predict(run, file, client, task)
    if run.scenario.privacy and (said := _privacy_statement(run.path)):
        note(said)
    if "targets" in run.catalog.record:
        if probabilities:
            raise InputError("--probabilities needs labels, and this model predicts numbers")
        header = ["row", *(found.names if len(found.names) > 1 else ["prediction"])]
        cells: Any = ([float(f"{value:.8g}") for value in each] for each in found.values)
    else:
        header = ["row", "prediction", "probability"]
        header += [f"probability of {label}" for label in found.names] if probabilities else []
        cells = (
            (found.names[at], *(f"{p:.6f}" for p in (each[at], *(each if probabilities else ()))))
            for at, each in zip(found.values.argmax(1).tolist(), found.values, strict=True)
        )
    rows = (
        (row, *(own if known else [None] * len(own)))
        for row, known, own in zip(found.rows, found.known, cells, strict=True)
    )
    content = encode_rows([header], len(header)) + encode_rows(rows, len(header))
    if out is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        return
    try:
        with out.open("xb") as written:
            written.write(content)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def _privacy_statement(folder: Path) -> str | None:
    """A run's summary knows what was spent. A site's state folder has only its models to ask."""
    from fedcl.inference.saved import privacy_statement
    from fedcl.results import load_run
    from fedcl.results.privacy import statement

    if (folder / "summary.json").is_file():
        return statement(load_run(folder).summary["privacy"])
    return privacy_statement(folder)
