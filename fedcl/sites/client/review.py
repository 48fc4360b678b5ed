"""After a period, a site measures what its own report shows. Nothing of this leaves the site."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedcl.core.disk import deny_others
from fedcl.data import Streams
from fedcl.data.own.options import FileOptions
from fedcl.inference.in_use import MODELS, Verdict, read_verdicts
from fedcl.inference.trained import TrainedRun
from fedcl.metrics.paired import Errors, is_clearly_lower
from fedcl.report import try_report
from fedcl.results import RunFolder
from fedcl.results.site import (
    REVIEW,
    Alone,
    PeriodScores,
    Review,
    drift_in_words,
    read_review,
    read_sent,
)
from fedcl.sites.client.alone import train_alone
from fedcl.sites.client.drift import find_drifts
from fedcl.sites.client.held_out import OwnRows
from fedcl.sites.deployable import hold_own_rows
from fedcl.training.context import TrainingContext

_SPARED = 5
"""A site that holds out no rows keeps one in so many from the model that it trains alone."""


def review(site: Path, context: TrainingContext, client: int, note: Callable[[str], None]) -> None:
    """Write the site's `review.json` and `report.html`, and say in its log what has drifted.

    This trains a model, so call it after the server has had its answer. A failure is only noted,
    since the site's model is safe.
    """
    try:
        verdicts = read_verdicts(site)
        last = read_review(site)
        is_due = verdicts and not (last and last.is_of(verdicts))
        if is_due and hold_own_rows(context.resolved.scenario):
            made = _Reviewer(site, context, client, verdicts).review(last, note)
            RunFolder(site).write_text(REVIEW, made.model_dump_json(indent=2))
    except Exception as error:  # It runs the user's model, and must not stop a following site.
        note(f"This site's report lacks its newest figures: {error}")
    try_report(site, note)
    deny_others(site, site / REVIEW, site / "report.html")


class _Reviewer:
    """Measures a site's models and columns after its latest verdict."""

    def __init__(
        self, site: Path, context: TrainingContext, client: int, verdicts: list[Verdict]
    ) -> None:
        self._site = site
        self._context = context
        self._client = client
        self._verdicts = verdicts
        self._begun = len(context.roster.orders[client])

    def review(self, last: Review | None, note: Callable[[str], None]) -> Review:
        context = self._context
        verdict = self._verdicts[-1]
        data = context.resolved.scenario.data
        assert isinstance(data, FileOptions)
        drifts = find_drifts(context.streams, data, self._client, self._begun)
        said = {(drift.period, drift.column) for drift in last.drifts} if last else set()
        for drift in drifts:
            if (drift.period, drift.column) not in said:
                note(drift_in_words(drift))
        periods, alone = self._compare(verdict) if verdict.rows else ([], None)
        return Review(
            verdicts=len(self._verdicts),
            offered=verdict.version,
            periods=periods,
            alone=alone,
            drifts=drifts,
            sent=read_sent(self._site, last),
        )

    def _compare(self, verdict: Verdict) -> tuple[list[PeriodScores], Alone | None]:
        context = self._context
        streams, rows = self._split(verdict.held_out)
        if not len(rows):
            return [], None
        in_use = rows.errors(self._open(verdict.in_use))
        previous = None
        if verdict.previous and verdict.previous != verdict.in_use:
            previous = rows.errors(self._open(verdict.previous))
        trained = train_alone(self._site, context.resolved, streams, self._client, self._begun)
        alone = rows.errors_of_network(trained)
        tasks = rows.rows.task
        periods = [
            PeriodScores(
                period=str(context.catalog.tasks[tasks[places[0]]].name),
                rows=len(places),
                in_use=rows.score(in_use[places]),
                previous=None if previous is None else rows.score(previous[places]),
                alone=rows.score(alone[places]),
            )
            for places in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(tasks)) + 1)
        ]
        return periods, _against(rows, in_use, alone, verdict.held_out)

    def _split(self, holds_out: bool) -> tuple[Streams, OwnRows]:
        """The streams to train alone on, and the rows to compare the models on."""
        context = self._context
        streams = context.streams
        positions = list(range(self._begun))
        if holds_out:
            split = context.resolved.scenario.evaluation.split
            return streams, OwnRows.of(context, self._client, positions, split)
        everything = OwnRows.of(context, self._client, positions, "train")
        spared = []
        for position, task in enumerate(context.roster.orders[self._client]):
            rows = context.streams.rows(self._client, position, "train")
            is_spared = np.arange(len(rows)) % _SPARED == _SPARED - 1
            streams = streams.with_rows(self._client, task, "train", rows[~is_spared])
            spared.append(is_spared)
        return streams, OwnRows(context, everything.rows[np.flatnonzero(np.concatenate(spared))])

    def _open(self, version: str) -> TrainedRun:
        context = self._context
        name = str(context.roster.names[self._client])
        return TrainedRun(self._site / MODELS / version, site=name, device=context.layout.device)


def _against(rows: OwnRows, in_use: Errors, alone: Errors, held_out: bool) -> Alone:
    is_better = is_clearly_lower(in_use, alone, rows.units)
    is_poorer = is_clearly_lower(alone, in_use, rows.units)
    return Alone(
        rows=len(rows),
        held_out=held_out,
        in_use=rows.score(in_use),
        alone=rows.score(alone),
        finding="better" if is_better else "worse" if is_poorer else "alike",
    )
