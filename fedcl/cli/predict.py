"""`fedcl predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcl.cli.arguments import DataSettings, TrustCode, data_settings
from fedcl.core.errors import InputError


def command(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="A run folder, or a site's state folder.")
    ],
    file: Annotated[
        Path, Argument(metavar="FILE", help="A table, an .npz, an image or a folder of them.")
    ],
    client: Annotated[
        str | None, Option(metavar="NAME", help="Whose model. By default each row's own.")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Which task. By default each row's own.")
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each label.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A new CSV file, in place of standard output.")
    ] = None,
    settings: DataSettings = None,
    trust_code: TrustCode = False,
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
