"""The winners of several methods as one scenario, in which each keeps its own settings."""

from collections.abc import Sequence

from fedcl.core.errors import InputError
from fedcl.scenario import Scenario, ScenarioSource, load_scenario
from fedcl.scenario.layers import override_layers

_METHOD = ("strategy", "learner")
_LABELS = {"name", "description", "method", "methods", "tuned", "untuned", "base"}


def without_method(
    source: ScenarioSource, overrides: Sequence[str], seed: int | None, fallback: Scenario
) -> Scenario:
    """The scenario before any preset or search has changed it.

    `fallback` is returned if the scenario only loads under a method, as when a `--set` names an
    option of a preset's model.
    """
    layers = zip(overrides, override_layers(overrides), strict=True)
    kept = [text for text, layer in layers if layer.values.keys().isdisjoint(("method", *_METHOD))]
    empty_preset = "methods.untuned={}"
    try:
        return load_scenario(source, method="untuned", overrides=[*kept, empty_preset], seed=seed)
    except InputError:
        return fallback


def combine(winners: Sequence[Scenario], untuned: Scenario) -> Scenario:
    """The first winner, with every winner under `tuned` and the `untuned` settings beside them.

    Each entry holds the same whole sections, so none depends on which method the top level has.
    """
    first = winners[0]
    if first.method is None:  # No name would choose it again.
        return first
    plain, *dumps = (each.model_dump(mode="json", exclude=_LABELS) for each in (untuned, *winners))
    keys = [key for key in plain if key in _METHOD or any(d[key] != plain[key] for d in dumps)]
    pairs = zip(winners, dumps, strict=True)
    tuned = {winner.method: {key: dump[key] for key in keys} for winner, dump in pairs}
    before = {key: plain[key] for key in keys if key not in _METHOD}
    base = next((each.base for each in (*winners, untuned) if each.base), None)
    return first.model_copy(update={"tuned": tuned, "untuned": before, "base": base})
