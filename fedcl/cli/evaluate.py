"""`fedcl evaluate`: a trained model's score on a labelled file."""

import json
from dataclasses import asdict

from fedcl.cli import arguments
from fedcl.cli.predict import (
    ModelFolder,
    RowsClient,
    RowsFile,
    RowsTask,
    naming_the_option,
    some_versions,
)
from fedcl.cli.terminal import show, show_table
from fedcl.core.formatting import NOTHING
from fedcl.core.machine import importing_for_good


def command(
    *,
    folder: ModelFolder,
    file: RowsFile,
    client: RowsClient = None,
    task: RowsTask = None,
    as_json: arguments.Json = False,
    settings: arguments.DataSettings = None,
    trust_code: arguments.TrustCode = False,
) -> None:
    """Score the model trained in DIR on FILE, whose rows have their labels or targets."""
    with importing_for_good():
        from fedcl.inference.evaluation import evaluate
        from fedcl.inference.trained import TrainedRun
        from fedcl.results.folder import strict_json

    run = TrainedRun(folder, arguments.data_settings(settings), trust_code=trust_code)
    with naming_the_option():
        found = evaluate(run, file, client, task)
    if as_json:
        print(json.dumps(strict_json(asdict(found)), indent=2))
        return
    show(f"Model: {some_versions(found.versions)}")
    show(f"Rows: {found.rows:,}")
    rows = [
        (found.score if name == "pooled" else name, NOTHING if value is None else f"{value:.4g}")
        for name, value in found.metrics.items()
    ]
    show_table(("metric", "value"), rows, numeric=("value",))
