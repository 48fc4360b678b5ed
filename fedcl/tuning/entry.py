"""`fedcl.tune`, and its result."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from fedcl.comparing.arguments import Arguments, at_least_one, listed, source_name
from fedcl.comparing.entry import frame_of
from fedcl.comparing.grid import Variant, method_names
from fedcl.core.errors import InputError, RunError
from fedcl.results import Result
from fedcl.runner.simulation import choose_folder
from fedcl.scenario import Overrides, Scenario, ScenarioSource, load_scenario
from fedcl.scenario.syntax import parse
from fedcl.tuning import search as searching
from fedcl.tuning.search import BEST, Search, TrialResult

_log = logging.getLogger("fedcl")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TuningResult:
    """What a search has tried and chosen. A notebook shows its `table`."""

    path: Path
    scenario: Scenario
    """The winning scenario, as in `best.yaml`. It has each method's own settings."""
    table: pd.DataFrame
    """A row for each method: its best settings, their validation score, and its winner's score."""
    trials: pd.DataFrame
    """A row for each trial, as in `trials.csv`."""
    settings: dict[str, dict[str, Any]]
    """By method, the best value of each key that was searched."""
    results: dict[str, Result]
    """By method, the run of its winner."""

    def _repr_html_(self) -> str:
        table = self.table.to_html(index=False, na_rep="")
        return f"<p><code>{escape(str(self.path))}</code></p>\n{table}"

    def __repr__(self) -> str:
        return f"{self.path}\n\n{self.table.to_string(index=False, na_rep='')}"


def tune(
    scenario: ScenarioSource,
    out: str | os.PathLike[str] | None = None,
    *,
    methods: str | Iterable[str] = (),
    search: Overrides = (),
    trials: int = 20,
    first_tasks: int | Literal["all"] | None = None,
    overrides: Overrides = (),
    seed: int | None = None,
    device: str = "auto",
    cohort: int | None = None,
) -> TuningResult:
    """Choose each method's settings on validation rows and run the winners, as `fedcl tune` does.

    `search` maps dotted keys to a list of choices, a tuple `(low, high)`, or a text such as
    `"log:0.001..1"`. Runs that `out` holds already are kept. `RunError` is raised only if no
    method's winner has been run.
    """
    at_least_one(trials=trials, cohort=cohort)
    if not (first_tasks in (None, "all") or isinstance(first_tasks, int)):
        raise InputError(f"first_tasks: expected a number or 'all', not {first_tasks!r}")
    if isinstance(search, Mapping):
        search = {key: _as_range(values) for key, values in search.items()}
    arguments = Arguments()
    folder = choose_folder(out, f"tune-{source_name(scenario)}").absolute()
    searches = searching.tune(
        arguments.source(scenario),
        folder,
        _Log(),
        methods=method_names(listed(methods)),
        overrides=arguments.settings(overrides),
        seed=seed,
        search=arguments.axes(search),
        trials=trials,
        first_tasks=first_tasks,
        device=device,
        cohort=cohort,
    )
    errors = [f"{each.method}: {each.error}" for each in searches if each.error]
    if len(errors) == len(searches):
        raise RunError("; ".join(errors))
    for error in errors:
        _log.warning("%s", error)
    return TuningResult(
        path=folder,
        scenario=load_scenario(folder / BEST),
        table=_winners(searches),
        trials=frame_of(searching.trial_records(searches, _values)),
        settings={each.method: _values(each.best.settings) for each in searches if each.best},
        results={each.method: each.result for each in searches if each.result},
    )


def _as_range(values: Any) -> Any:
    match values:
        case (Real() as low, Real() as high) if isinstance(values, tuple):
            return f"{low}..{high}"
    return values


def _values(settings: Variant) -> dict[str, Any]:
    return {key: parse(text, key)[0] for key, text in settings.variation}


def _winners(searches: list[Search]) -> pd.DataFrame:
    keys = dict.fromkeys(key for each in searches for key in each.space)
    rows = []
    for each in searches:
        best = each.best or each.trials[0]
        rows.append(
            {
                "method": each.method,
                **keys,
                **(_values(best.settings) if each.best else {}),
                "scored_by": best.scored_by,
                "validation_score": best.score,
                "score": each.result and each.result.metrics["final"],
                "error": each.error,
            }
        )
    return frame_of(rows)


class _Log:
    """A `SearchWatcher` whose notes are warnings of the `fedcl` logger."""

    def begin(self, search: Search, trials: int) -> None:
        _log.info("%s: %d trials", search.method, trials)

    def note(self, text: str) -> None:
        _log.warning("%s", text)

    def ended(self, trial: TrialResult) -> None:
        _log.info("trial %d: %s", trial.number, trial.error or trial.score)

    def chosen(self, search: Search, best: TrialResult) -> None:
        _log.info("%s: trial %d is the best", search.method, best.number)
