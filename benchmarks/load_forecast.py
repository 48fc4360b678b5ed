"""The error of examples/grid-load on the years that it was not trained on.

    python -m benchmarks.load_forecast FOLDER [--validate] [--set KEY=VALUE]

FOLDER holds the ten regions' files. `--validate` stops training a year earlier and scores 2016, so
that settings can be chosen without a look at the test. An error is in percent of the true load.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

import fedcl

SCENARIO = Path(__file__).parent.parent / "examples" / "grid-load" / "day-ahead.yaml"
AHEAD = pd.Timedelta(hours=24)


def forecasts(
    folder: Path, *, validate: bool = False, settings: Sequence[str] = ()
) -> pd.DataFrame:
    """Train the example. Returns each scored hour's load, forecast and load a day before."""
    first, last = (2016, 2016) if validate else (2017, 2018)
    overrides = [f"data.path={folder.resolve()}", f"tasks.count={first - 2002}", *settings]
    with tempfile.TemporaryDirectory() as out:
        model = fedcl.run(SCENARIO, out, overrides=overrides, device="cpu").model()
        regions = []
        for file in sorted(folder.glob("*.csv*")):
            rows = pd.read_csv(file, parse_dates=["Datetime"])
            rows = rows[rows.Datetime.dt.year.between(first - 1, last)]
            rows = rows.assign(forecast=model.predict(rows))
            rows.columns = pd.Index(["hour", "load", "forecast"])
            rows = rows.drop_duplicates("hour").set_index("hour")
            ahead = rows.rename(columns={"load": "before"}).shift(freq=AHEAD)
            regions.append(rows[["load"]].join(ahead).loc[lambda f: f.index.year >= first])
    return pd.concat(regions)


def percent_error(hours: pd.DataFrame, column: str) -> float:
    """The mean absolute error of a column, over the hours that have a forecast."""
    hours = hours.dropna()
    return 100 * float(((hours[column] - hours.load).abs() / hours.load).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    hours = forecasts(given.folder, validate=given.validate, settings=given.set)
    print(f"{len(hours.dropna()):,} of {len(hours):,} hours have a forecast")
    print(f"the model: {percent_error(hours, 'forecast'):.2f}%")
    print(f"the same hour of the day before: {percent_error(hours, 'before'):.2f}%")


if __name__ == "__main__":
    main()
