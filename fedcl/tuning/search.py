"""The searches of one or several methods, from their checks to their winners' runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from fedcl.comparing.common_rows import read_common
from fedcl.comparing.executor import run_locally
from fedcl.comparing.folders import claim, progress_of
from fedcl.comparing.grid import Variant
from fedcl.comparing.planning import RunChecker, method_label, scored_as, sets_method
from fedcl.comparing.worker import RunRequest
from fedcl.core.errors import InputError, RunError
from fedcl.core.formats import FORMAT
from fedcl.data.encoder import encoding_on
from fedcl.executor import choose_device
from fedcl.metrics.names import is_loss
from fedcl.results import Result, RunFolder, load_run
from fedcl.results.privacy import NO_PRIVACY
from fedcl.scenario import Scenario, ScenarioSource, dump_scenario, load_scenario, located
from fedcl.tuning.protocol import TuningProtocol
from fedcl.tuning.sampling import explore, trial_count
from fedcl.tuning.space import SearchChoices, SearchSpace, search_space, searches_by_method
from fedcl.tuning.winners import combine, without_method

BEST = "best.yaml"
TABLE = "trials.csv"


@dataclass(frozen=True)
class TrialResult:
    """The result of one trial: a score on validation rows, or else an error."""

    number: int
    settings: Variant
    scored_by: str | None = None
    score: float | None = None
    folder: str | None = None
    error: str | None = None

    @property
    def loss(self) -> float:
        """What the search minimises. A failure counts as the worst, so the search avoids it."""
        if self.score is None or self.scored_by is None:
            return math.inf
        return self.score if is_loss(self.scored_by) else -self.score


@dataclass
class Search:
    """The search of one method: what it tries, and what has come of that so far."""

    scenario: Scenario
    space: SearchSpace
    protocol: TuningProtocol
    common: bool = False
    """Whether its trials differ in the scored model, and so are ranked on common rows."""
    trials: list[TrialResult] = field(default_factory=list)
    result: Result | None = None
    """The run of the winner, once it has finished."""
    error: str | None = None
    """Why there is no winner, or why the winner's run failed."""

    @property
    def method(self) -> str:
        """What tables call the method."""
        return method_label(self.scenario)

    @property
    def best(self) -> TrialResult | None:
        """The earliest of the best trials."""
        scored = [trial for trial in self.trials if trial.score is not None]
        if len(kinds := {trial.scored_by or "" for trial in scored}) > 1:
            names = " and ".join(sorted(kinds))
            raise RunError(f"trials scored by {names} cannot be ranked together")
        return min(scored, key=lambda trial: trial.loss, default=None)

    def with_settings(self, settings: Variant) -> Scenario:
        """The method's scenario under a trial's settings, with all of its tasks."""
        return load_scenario(self.scenario, overrides=settings.overrides)


class SearchWatcher(Protocol):
    """Is told how the searches go, so that it can show progress."""

    def begin(self, search: Search, trials: int) -> None:
        """A method's first trial is about to start."""

    def note(self, text: str) -> None:
        """Something that limits what the result shows."""

    def ended(self, trial: TrialResult) -> None:
        """A trial has finished or failed."""

    def chosen(self, search: Search, best: TrialResult) -> None:
        """The winner is written, and its run is about to start."""


def tune(
    source: ScenarioSource,
    out: Path,
    watch: SearchWatcher,
    *,
    methods: Sequence[str] = (),
    overrides: Sequence[str] = (),
    seed: int | None = None,
    search: Sequence[str] = (),
    trials: int = 20,
    first_tasks: int | Literal["all"] | None = None,
    device: str = "auto",
    cohort: int | None = None,
) -> list[Search]:
    """For each method, run the trials that `out` does not hold yet, and then the winner.

    All winners are written to one scenario file. A method that fails does not stop the others.
    """
    choose_device(device)
    sets_method(overrides, len(methods) > 1)
    runs = _Runs(out, device, cohort)
    searches = []
    names: Sequence[str | None] = methods or (None,)
    scenarios = [load_scenario(source, method=m, overrides=overrides, seed=seed) for m in names]
    for name, given in zip(names, searches_by_method(scenarios, search), strict=True):
        with located(source, method=name, overrides=overrides, seed=seed) as scenario:
            searches.append(_checked_search(scenario, given, first_tasks, runs.checker))
        if search and not given:
            watch.note(f"No --search applies to {name}, so its default keys are searched.")
    untuned = without_method(source, overrides, seed, searches[0].scenario)
    with suppress(InputError):  # Then the methods' own settings decide what the tasks are.
        untuned = searches[0].protocol.for_report(untuned)

    with claim(out, "search", (BEST, TABLE)):
        _write_head(out, searches)
        for note in dict.fromkeys(note for each in searches for note in each.protocol.notes):
            watch.note(note)
        if _privacy_note(searches):
            watch.note(NO_PRIVACY)
        winners = []
        for each in searches:
            watch.begin(each, trial_count(each.space, trials))
            if each.common:
                watch.note(
                    "Trials differ in which model is scored, so each is scored on all clients' "
                    "validation rows together."
                )
            loss_of = partial(_try, each, searches, runs, watch)
            explore(each.space, trials, each.scenario.seed, loss_of)
            if (best := each.best) is None:
                each.error = f"every trial failed, the first because: {each.trials[0].error}"
                continue
            winners.append(each.protocol.for_report(each.with_settings(best.settings)))
            RunFolder(out).write_text(BEST, dump_scenario(combine(winners, untuned)))
            watch.chosen(each, best)
            try:
                each.result = runs.finish("final", best.settings, winners[-1])
            except RunError as error:
                each.error = f"{out / BEST} is written, but the winner's run failed: {error}"
    return searches


def _checked_search(
    scenario: Scenario,
    given: Sequence[str],
    first_tasks: int | Literal["all"] | None,
    checker: RunChecker,
) -> Search:
    """One method's search, checked before anything trains."""
    # The winners of an earlier search were chosen for other tasks.
    scenario = scenario.model_copy(update={"tuned": {}, "untuned": {}})
    space = search_space(scenario, given)
    protocol = TuningProtocol.of(checker.divide(scenario)[1].orders, first_tasks)
    for stage in (scenario, protocol.for_trial(scenario), protocol.for_report(scenario)):
        if refusal := checker.check(Variant(None), stage).refusal:
            raise InputError(refusal)
    listed = [(key, axis) for key, axis in space.items() if isinstance(axis, SearchChoices)]
    changes = [[], *([f"{key}={value}"] for key, axis in listed for value in axis.values)]
    tried = (checker.check(Variant(None), load_scenario(scenario, overrides=c)) for c in changes)
    common = len({scored_as(planned.scenario) for planned in tried if planned.scenario}) > 1
    return Search(scenario, space, protocol, common)


class _Runs:
    """Performs the runs of a search, in folders named after all that decides their result."""

    def __init__(self, out: Path, device: str, cohort: int | None) -> None:
        self.out = out.absolute()
        self.checker = RunChecker()
        self._device = device
        self._cohort = cohort

    def finish(
        self, group: str, settings: Variant, scenario: Scenario, common: bool = False
    ) -> Result:
        """Start, resume or only read the run. A refusal or a failure is a `RunError`."""
        with encoding_on(choose_device(self._device)):
            planned = self.checker.check(settings, scenario).found_in(self.out / group)
        if planned.scenario is None or planned.folder is None:
            raise RunError(planned.refusal)
        folder = self.out / group / planned.folder
        state = progress_of(folder, planned.scenario)
        if state != "finished" or (common and "error" in read_common(folder)):
            values = planned.scenario.model_dump(mode="json")
            errors = []
            request = RunRequest(
                values, str(folder), state != "new", self._device, self._cohort, common
            )
            run_locally([request], lambda _, error: errors.append(error), jobs=1)
            if errors[0] is not None:
                raise RunError(errors[0])
        return load_run(folder)


def _try(
    search: Search, searches: Sequence[Search], runs: _Runs, watch: SearchWatcher, settings: Variant
) -> float:
    """Run one trial, record it, and give its loss."""
    search.trials.append(trial := _attempt(search, settings, runs))
    _write_table(runs.out, searches)
    watch.ended(trial)
    return trial.loss


def _attempt(search: Search, settings: Variant, runs: _Runs) -> TrialResult:
    number = len(search.trials) + 1
    try:
        tried = search.protocol.for_trial(search.with_settings(settings))
        result = runs.finish("trials", settings, tried, search.common)
    except (InputError, RunError) as error:
        return TrialResult(number, settings, error=str(error))
    found = read_common(result.path) if search.common else {"score": result.metrics["final"]}
    score = found.get("score")
    folder = result.path.relative_to(runs.out).as_posix()
    why = str(found.get("error", "it has no finite score on validation rows"))
    error_text = why if score is None else None
    return TrialResult(number, settings, result.summary["score"], score, folder, error_text)


def _privacy_note(searches: Sequence[Search]) -> dict[str, str]:
    """The further key of `search.json`, and column of the table, that a private search has."""
    is_private = any(search.scenario.privacy for search in searches)
    return {"privacy_note": NO_PRIVACY} if is_private else {}


def _write_head(out: Path, searches: Sequence[Search]) -> None:
    first = searches[0]
    spaces = {each.method: {k: str(axis) for k, axis in each.space.items()} for each in searches}
    head = {
        "format": FORMAT,
        "name": first.scenario.name,
        "first_tasks": first.protocol.first,
    }
    searched = {"space": spaces[first.method], "methods": spaces}
    RunFolder(out).write_json("search.json", head | searched | _privacy_note(searches))


def trial_records(
    searches: Sequence[Search], values_of: Callable[[Variant], Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The rows of `trials.csv`. `values_of` gives a trial's settings by key."""
    keys = dict.fromkeys(key for search in searches for key in search.space)
    rows = []
    for search in searches:
        best = search.best
        for trial in search.trials:
            rows.append(
                {
                    "trial": trial.number,
                    **keys,
                    **values_of(trial.settings),
                    "scored_by": trial.scored_by,
                    "validation_score": trial.score,
                    "best": trial is best,
                    "folder": trial.folder,
                    "error": trial.error,
                    "method": search.method,
                    **_privacy_note(searches),
                }
            )
    return rows


def _write_table(out: Path, searches: Sequence[Search]) -> None:
    rows = trial_records(searches, lambda settings: dict(settings.variation))
    RunFolder(out).write_table(TABLE, list(rows[0]), [list(row.values()) for row in rows])
