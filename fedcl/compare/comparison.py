"""A comparison from its checks to its files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from fedcl.compare.common_rows import read_common
from fedcl.compare.executor import Executor, run_locally
from fedcl.compare.files import WRITTEN, save
from fedcl.compare.folders import claim, progress_of
from fedcl.compare.grid import Variant
from fedcl.compare.measure import measure
from fedcl.compare.on_ray import run_on_ray
from fedcl.compare.rows import Comparison, Row, Run, mark_fronts
from fedcl.compare.trials import Trial, find_baseline, plan_trials
from fedcl.compare.worker import Order
from fedcl.core.errors import InputError
from fedcl.core.formats import COMPARISON_FORMAT
from fedcl.report import try_report
from fedcl.report.basis import ON_COMMON_ROWS
from fedcl.report.formatting import count
from fedcl.results import load_run
from fedcl.runtimes.executor import choose_device
from fedcl.runtimes.ray import RuntimeChoice, ray_options
from fedcl.scenario import ScenarioSource, fingerprint


class Progress(Protocol):
    def begin(self, to_run: int, finished: int) -> None:
        """The checks are over. `finished` runs were found in the folder, and are not repeated."""

    def ended(self, trial: Trial, error: str | None) -> None:
        """One of the runs has finished or failed."""

    def note(self, text: str) -> None:
        """Something about where the runs go."""

    def refused(self, trial: Trial, reason: str) -> None:
        """This one will not be run."""


def compare(
    source: ScenarioSource,
    out: Path,
    variants: Sequence[Variant],
    progress: Progress,
    *,
    overrides: Sequence[str] = (),
    seeds: int = 1,
    target: float | None = None,
    baseline: str | None = None,
    device: str = "auto",
    cohort: int | None = None,
    jobs: int | None = None,
    runtime: RuntimeChoice = "local",
) -> Comparison:
    """Run what `out` does not hold yet, and save the table there. Failed runs are rows in it."""
    ray, on_gpu = ray_options(runtime), choose_device(device).type == "cuda"
    if ray is not None:
        if jobs is not None:
            raise InputError("under --runtime ray, --ray-workers says how many runs go at once")
        if on_gpu and ray.gpus is None:
            ray = ray.model_copy(update={"gpus": 1.0})
        executor: Executor = partial(run_on_ray, options=ray, note=progress.note)
    else:
        # Each run sizes its cohorts as if the GPU's memory were its own.
        executor = partial(run_locally, jobs=(jobs or 1) if on_gpu else jobs)
    trials = plan_trials(source, variants, overrides, seeds, target)
    baseline_row = find_baseline(trials, baseline)
    with claim(out, "comparison", COMPARISON_FORMAT, WRITTEN):
        errors = _run_missing(trials, out.absolute(), device, cohort, executor, progress)
        rows: dict[Variant, Row] = {}
        for trial in trials:
            row = rows.setdefault(trial.variant, Row(trial.method, trial.variant))
            if trial.scenario is not None:
                row.scored_by, row.common = trial.score, trial.common
                row.model, row.split = (
                    trial.scenario.evaluation.model,
                    trial.scenario.evaluation.split,
                )
            row.runs.append(_read(trial, out, errors.get(trial.folder), target))
        name = next(trial.scenario.name for trial in trials if trial.scenario)
        comparison = Comparison(name, tuple(overrides), target, list(rows.values()), baseline_row)
        mark_fronts(comparison.rows)
        save(comparison, out)
        try_report(out, progress.note)
    return comparison


def _run_missing(
    trials: Sequence[Trial],
    out: Path,
    device: str,
    cohort: int | None,
    executor: Executor,
    progress: Progress,
) -> dict[str | None, str | None]:
    """What went wrong, by folder name."""
    errors: dict[str | None, str | None] = {}
    to_train: dict[str, Trial] = {}
    orders, finished = [], 0
    for trial in trials:
        if trial.scenario is None or trial.folder is None:
            progress.refused(trial, trial.refusal or "")
            continue
        folder = out / trial.folder
        try:
            state = progress_of(folder, trial.scenario)
        except (InputError, OSError) as error:
            errors[trial.folder] = str(error)
            progress.refused(trial, str(error))
            continue
        finished += state == "finished"
        if state != "finished":
            to_train[str(folder)] = trial
        elif not trial.common or "error" not in read_common(folder):
            continue
        values = trial.scenario.model_dump(mode="json")
        orders.append(Order(values, str(folder), state != "new", device, cohort, trial.common))

    def done(order: Order, error: str | None) -> None:
        if trial := to_train.get(order.folder):
            errors[trial.folder] = error
            progress.ended(trial, error)
        elif error is not None:
            progress.note(f"{order.folder} could not be scored on common rows: {error}")

    progress.begin(len(to_train), finished)
    if to_score := len(orders) - len(to_train):
        progress.note(f"Scoring the saved models of {count(to_score, 'run')} on common rows.")
    executor(orders, done)
    return errors


def _read(trial: Trial, out: Path, error: str | None, target: float | None) -> Run:
    if trial.scenario is None or trial.folder is None:
        return Run(trial.seed, "refused", error=trial.refusal)
    where = trial.folder, fingerprint(trial.scenario)
    if error is None:
        try:
            result = load_run(out / trial.folder)
            figures, notes = measure(result, target), tuple(result.summary.get("notes", ()))
        except InputError as damage:
            error = str(damage)
        else:
            common = read_common(result.path) if trial.common else None
            if common is not None:
                figures |= {name: common.pop(name, None) for name in ON_COMMON_ROWS}
            missing = tuple(result.summary["scored"].get("missing", ()))
            return Run(trial.seed, "finished", *where, None, figures, notes, missing, common)
    return Run(trial.seed, "failed", *where, error=error)
