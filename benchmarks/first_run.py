"""What `fedcl init` and `fedcl run` give with no further setting, beside scikit-learn.

    python -m benchmarks.first_run [TABLE ...] [--validate] [--set KEY=VALUE]

The references are fitted to all clients' training rows pooled, with the inputs that fedcl has, and
all scores are over the same held-out rows. `--validate` scores validation rows, so that a recipe
can be chosen without a look at the test. Tables in `$FEDCL_DATA` are left out if they are absent,
and so are those of statsmodels unless it is installed.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import fedcl
from fedcl.cli import main as fedcl_command
from fedcl.data import Split, Streams
from fedcl.scenario.resolved import load_streams


class Table(NamedTuple):
    """A path under `$FEDCL_DATA` or a function that makes the rows, and the flags of `init`."""

    source: str | Callable[[], pd.DataFrame]
    flags: str


def from_sklearn(name: str) -> pd.DataFrame:
    return getattr(datasets, f"load_{name}")(as_frame=True).frame


def from_statsmodels(name: str) -> pd.DataFrame:
    return importlib.import_module(f"statsmodels.datasets.{name}").load_pandas().data


def generated(make: Callable[..., tuple[np.ndarray, np.ndarray]], **options: float) -> pd.DataFrame:
    x, y = make(100_000, random_state=0, **options)
    return pd.DataFrame(x.round(4)).add_prefix("x").assign(y=y)


TABLES = {
    "steel-energy": Table("small-tables/steel-energy.csv.gz", "--label Load_Type"),
    "heart-failure": Table("small-tables/heart-failure.csv", "--label DEATH_EVENT"),
    "power-plant": Table("small-tables/power-plant.xlsx", "--target EP"),
    "embassy-pollution": Table("small-tables/embassy-pollution.csv.gz", "--target pm2.5"),
    "heart-disease": Table("heart-disease", "--label disease"),
    "beijing-air": Table("beijing-air", "--target PM2.5 --window 6 --horizon 6"),
    "iris": Table(partial(from_sklearn, "iris"), ""),
    "wine": Table(partial(from_sklearn, "wine"), ""),
    "breast-cancer": Table(partial(from_sklearn, "breast_cancer"), ""),
    "diabetes": Table(partial(from_sklearn, "diabetes"), ""),
    "digits": Table(partial(from_sklearn, "digits"), ""),
}
UNTUNED = {
    "phone-activity": Table("phone-activity", ""),
    "doctor-visits": Table(partial(from_statsmodels, "randhie"), "--target mdvis"),
    "marriages": Table(partial(from_statsmodels, "fair"), "--label rate_marriage"),
    "election-1996": Table(partial(from_statsmodels, "anes96"), "--label vote"),
    "schools": Table(partial(from_statsmodels, "star98"), "--target LOWINC"),
    "sunspots": Table(
        partial(from_statsmodels, "sunspots"), "--target SUNACTIVITY --window 11 --horizon 1"
    ),
    "friedman-100k": Table(partial(generated, datasets.make_friedman1, noise=1), "--target y"),
    "clusters-100k": Table(
        partial(
            generated, datasets.make_classification, n_features=40, n_informative=12, n_classes=5
        ),
        "--label y",
    ),
}
"""These had no part in the choice of the recipe."""


class Scores(NamedTuple):
    """Accuracies or RMSEs."""

    baseline: float
    linear: float
    trees: float
    fedcl: float
    is_accuracy: bool

    def behind(self, reference: float) -> float:
        """By how many points of accuracy, or percent of RMSE, fedcl is worse."""
        return 100 * (reference - self.fedcl if self.is_accuracy else self.fedcl / reference - 1)


def pooled(streams: Streams, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """All clients' inputs and targets, as the model gets them."""
    x, y = streams.pooled(split)
    return x.numpy(), y.numpy().ravel()


def beside_references(scenario: fedcl.Scenario, score: float) -> Scores:
    streams = load_streams(scenario)
    x, y = pooled(streams, "train")
    held_x, held_y = pooled(streams, scenario.evaluation.split)
    targets = streams.catalog.targets
    models = [
        DummyClassifier(),
        LogisticRegression(max_iter=1000),
        HistGradientBoostingClassifier(),
    ]
    if targets:
        models = [DummyRegressor(), Ridge(), HistGradientBoostingRegressor()]
    models[-1].set_params(random_state=0)
    with warnings.catch_warnings(action="ignore"):
        fitted = [model.fit(x.reshape(len(x), -1), y) for model in models]
    answers = [model.predict(held_x.reshape(len(held_x), -1)) for model in fitted]
    if not targets:
        return Scores(*(np.mean(answer == held_y) for answer in answers), score, is_accuracy=True)
    if targets["forecast"]:  # A column and its target are scaled alike.
        answers[0] = held_x[:, streams.catalog.record["columns"].index(targets["names"][0]), -1]
    errors = [targets["std"][0] * np.sqrt(np.mean((answer - held_y) ** 2)) for answer in answers]
    return Scores(*errors, score, is_accuracy=False)


def first_run(table: Table, settings: Sequence[str] = ()) -> tuple[Scores, float]:
    """The scores, and the seconds that `init` and `run` took."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(table.source, str):
            path = Path(os.environ["FEDCL_DATA"], table.source)
        else:
            path = Path(folder, "table.csv")
            table.source().to_csv(path, index=False)
        file = Path(folder, "scenario.yaml")
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            if fedcl_command(["init", str(path), "--out", str(file), *table.flags.split()]):
                raise RuntimeError(f"fedcl init has refused {path}")
        scenario = fedcl.load_scenario(file, overrides=settings)
        score = fedcl.run(scenario, Path(folder, "run"), device="cpu").metrics["pooled"]
        seconds = time.perf_counter() - started
        return beside_references(scenario, score), seconds


def is_there(table: Table) -> bool:
    if isinstance(table.source, str):
        return Path(os.environ.get("FEDCL_DATA", ""), table.source).exists()
    needs_statsmodels = getattr(table.source, "func", None) is from_statsmodels
    return not needs_statsmodels or importlib.util.find_spec("statsmodels") is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    settings = given.set
    if given.validate:
        settings += ["data.validation_fraction=0.2", "evaluation.split=validation"]
    tables = TABLES | UNTUNED
    print(
        "| table | score | baseline | linear | trees | fedcl | behind linear | behind trees | s |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    gaps: dict[str, list[float]] = {"points": [], "percent": []}
    for name in given.tables or [name for name in tables if is_there(tables[name])]:
        scores, seconds = first_run(tables[name], settings)
        gaps["points" if scores.is_accuracy else "percent"].append(scores.behind(scores.trees))
        cells = [
            f"{name} *" if name in UNTUNED else name,
            "accuracy" if scores.is_accuracy else "RMSE",
            *(f"{score:#.3g}" for score in scores[:4]),
            *(f"{scores.behind(reference):+.1f}" for reference in (scores.linear, scores.trees)),
            f"{seconds:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    for unit, found in gaps.items():
        if found:
            print(f"The median gap to the trees is {statistics.median(found):+.1f} {unit}.")


if __name__ == "__main__":
    main()
