"""`fedcl predict`: a trained model's answers for new rows, as CSV."""

import sys
from pathlib import Path
from typing import Annotated

from fedcl.cli import arguments
from fedcl.cli.arguments import argument, data_settings, option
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
    """Predict the label of each row of FILE with the model trained in DIR. Prints CSV."""
    from fedcl.inference.predictions import predict
    from fedcl.inference.trained import TrainedRun
    from fedcl.results.tables import encode_rows

    run = TrainedRun(folder, data_settings(settings), trust_code=trust_code)
    found = predict(run, file, client, task)
    header = ["row", "prediction", "probability"]
    header += [f"probability of {label}" for label in found.labels] if probabilities else []
    best = found.probabilities.argmax(1).tolist()
    rows = (
        (row, found.labels[at], *(f"{p:.6f}" for p in (each[at], *(each if probabilities else ()))))
        for row, at, each in zip(found.rows, best, found.probabilities, strict=True)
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
