"""What `fedcl init` does about columns that give the answer away: it asks, or leaves them out."""

from typing import TYPE_CHECKING

import typer

from fedcl.cli.terminal import can_ask, show

if TYPE_CHECKING:
    from fedcl.data import Streams
    from fedcl.scenario import Scenario


def honest_inputs(scenario: "Scenario", streams: "Streams") -> tuple[list[str] | None, list[str]]:
    """The input columns, if some are to be left out, and a line for each suspect."""
    from fedcl.data.own.giveaways import find_giveaways, follow_up_times
    from fedcl.data.own.loading import training_rows
    from fedcl.data.own.options import FileOptions

    options = scenario.data
    assert isinstance(options, FileOptions)
    # Listed or declared inputs are the user's choice, and a forecast's come before its answer.
    if options.features is not None or options.public or options.horizon:
        return None, []
    features = streams.catalog.record["agreement"]["features"]
    if not features:
        return None, []
    records, rows = training_rows(options, scenario.seed)
    suspects = find_giveaways(records, rows)
    suspects += follow_up_times(records, rows, options.one_label or "")
    kept = list(features)
    lines = []
    for suspect in suspects:
        if not (columns := [name for name in kept if name in suspect.columns]):
            continue
        named = ", ".join(f"{name!r:.40}" for name in columns)
        is_all = (suspect.is_all and not options.text) or len(columns) == len(kept)
        is_kept = is_all
        if can_ask() and len(columns) < len(kept):
            show(f"{named} may give the answer away: {suspect.reason}.")
            is_kept = typer.confirm("Will that be known when you predict?", default=is_all)
        elif is_all:
            lines.append(
                f"suspect: {named}, because {suspect.reason}. Nothing else predicts the answer, so "
                "this stays an input. The score means little unless it is known beforehand."
            )
        if not is_kept:
            kept = [name for name in kept if name not in columns]
            lines.append(
                f"left out: {named}, because {suspect.reason}. Add to data.features what will be "
                "known when you predict."
            )
    if kept == list(features):
        return None, lines
    return [name for name in kept if not options.is_text_feature(name)], lines
