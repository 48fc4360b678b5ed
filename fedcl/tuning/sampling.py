"""Optuna proposes the settings of each trial."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import optuna

from fedcl.comparing.grid import Variant
from fedcl.tuning.space import SearchChoices, SearchRange, SearchSpace

RANDOM_TRIALS = 6
"""How many trials come before their scores begin to guide the search."""


def trial_count(space: SearchSpace, most: int) -> int:
    """How many trials a search makes: `most`, or fewer if a full grid is smaller."""
    return len(_grid(space, most)) or most


def explore(space: SearchSpace, most: int, seed: int, loss_of: Callable[[Variant], float]) -> None:
    """Call `loss_of` for each trial. Equal losses lead to equal proposals.

    That is how a search resumes: it starts over, and finished runs answer from their folders.
    """
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=RANDOM_TRIALS)
        study = optuna.create_study(sampler=sampler, direction="minimize")
        first: Sequence[dict[str, Any]] = _grid(space, most)
        for values in first or [_scenario_values(space)]:
            study.enqueue_trial(values)
        for _ in range(trial_count(space, most)):
            trial = study.ask()
            settings = tuple((key, _suggest(trial, key, axis)) for key, axis in space.items())
            study.tell(trial, loss_of(Variant(None, settings)))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _grid(space: SearchSpace, most: int) -> list[dict[str, str]]:
    """Every combination, if there are only lists of values and enough trials for them all."""
    lists = [axis.values for axis in space.values() if isinstance(axis, SearchChoices)]
    if len(lists) < len(space) or math.prod(map(len, lists)) > most:
        return []
    return [dict(zip(space, values, strict=True)) for values in product(*lists)]


def _scenario_values(space: SearchSpace) -> dict[str, float]:
    ranges = {key: axis for key, axis in space.items() if isinstance(axis, SearchRange)}
    return {key: axis.start for key, axis in ranges.items() if axis.start is not None}


def _suggest(trial: optuna.Trial, key: str, axis: SearchRange | SearchChoices) -> str:
    if isinstance(axis, SearchChoices):
        return trial.suggest_categorical(key, axis.values)
    if axis.whole:
        return axis.text(trial.suggest_int(key, int(axis.low), int(axis.high), log=axis.log))
    return axis.text(trial.suggest_float(key, axis.low, axis.high, log=axis.log))
