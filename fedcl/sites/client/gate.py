"""The gate: a site puts a new model into use only if it is no worse on the site's own rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.data import Indices, Split
from fedcl.evaluation.evaluator import FinalModels
from fedcl.inference.in_use import Reason, Verdict, read_verdicts, record_verdict
from fedcl.inference.trained import TrainedRun
from fedcl.metrics.names import ScoreKind
from fedcl.metrics.paired import (
    SIGNIFICANCE,
    Errors,
    is_clearly_lower,
    is_harder,
    is_worse,
    unit_means,
)
from fedcl.results import RunFolder
from fedcl.results.events import timestamp
from fedcl.scenario import dump_scenario
from fedcl.server.outputs import write_inputs, write_models
from fedcl.sites.client.held_out import OwnRows
from fedcl.sites.client.model_shelf import ModelShelf
from fedcl.sites.deployable import hold_own_rows
from fedcl.training.context import TrainingContext

TRIFLE = 0.05
"""Training twice gives two models that differ a little, and enough rows show any difference. So a
rise of the error by less than this share of it holds no model back."""
COLLAPSE_POINTS = 0.2
COLLAPSE_FACTOR = 4
"""The earlier periods are lost if a fraction falls by so much, or another error grows so often."""
WILD = 25
"""No row's error counts for more than this many times the usual one."""
FEW_UNITS = 30
"""With fewer independent held-out rows than this, even a large fall may look like chance."""

_HELD_BACK: tuple[Reason, ...] = ("worse", "declined", "forgot", "outvoted")
_WHY: dict[Reason, str] = {
    "first": "it is this site's first",
    "no_worse": "it is no worse than {previous}",
    "untested": "this site has no rows to test it on",
    "experiment": "a run on a named data set is an experiment, and has no gate",
    "restored": "the run was rolled back to it",
    "ordered": "the earlier models must not be used any more",
    "worse": "it is worse than {previous}, beyond chance",
    "declined": "it is worse than the earlier {best}, beyond chance",
    "forgot": "it is far worse than {previous} on all periods before the newest",
    "outvoted": "most sites have found it worse than their own",
}


@dataclass(frozen=True, kw_only=True)
class Offer:
    """The models that a server hands over at the end of a period."""

    weights: Tensors
    """The global model."""
    final_models: Iterable[tuple[int, FinalModels]]
    """The site's own models, if its method has any."""
    begun: int
    """How many tasks the site has begun."""
    rounds: int | None = None
    """The rounds of the run, as the server counts them."""
    replace: bool = False
    """Whether the earlier models must go, as when a site has withdrawn its consent."""
    outvoted: bool = False
    """Whether most sites hold the models back. A site whose own rows are faulty may well not."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The errors of the models on each of a site's held-out rows."""

    new: Errors
    in_use: Errors
    best: Errors
    units: Indices
    periods: Indices
    """Each row's task. The rows are in the order of their periods."""
    kind: ScoreKind

    def tamed(self) -> "Evidence":
        """The same without wild errors, so that a few faulty rows cannot decide or hide a fall."""
        if self.kind.is_fraction:
            return self
        means = unit_means(self.in_use, self.periods)
        usual = abs(float(np.quantile(means, 0.5, method="lower")))
        most = WILD * usual if 0 < usual < np.inf else 1e100
        return replace(
            self,
            new=np.minimum(self.new, most),
            in_use=np.minimum(self.in_use, most),
            best=np.minimum(self.best, most),
        )


def judge(evidence: Evidence) -> Reason:
    """Why the new model is held back, or `no_worse`."""
    if _has_risen(evidence.new, evidence.in_use, evidence.units):
        return "worse"
    # Many falls that are each within chance add up to one that is not. The best of many models
    # has been lucky on these very rows, so this test is stricter.
    if _has_risen(evidence.new, evidence.best, evidence.units, SIGNIFICANCE / 10):
        return "declined"
    # The newest rows may be the faulty ones, so a gain on them excuses no collapse on the others.
    earlier = evidence.periods != evidence.periods[-1]
    if earlier.any():
        before = evidence.in_use[earlier]
        margin = _collapse(before, evidence.kind)
        if is_worse(evidence.new[earlier], before, evidence.units[earlier], margin):
            return "forgot"
    return "no_worse"


def _has_risen(
    new: Errors, old: Errors, units: Indices, significance: float = SIGNIFICANCE
) -> bool:
    return is_worse(new, old, units, TRIFLE * abs(float(old.mean())), significance)


def _collapse(errors: Errors, kind: ScoreKind) -> float:
    """The rise of these errors' mean that counts as a collapse."""
    if kind.is_fraction:
        return COLLAPSE_POINTS
    return (COLLAPSE_FACTOR - 1) * abs(float(errors.mean()))


@dataclass(frozen=True)
class _Scored:
    """A model, with its errors on the site's held-out rows."""

    version: str
    run: TrainedRun
    errors: Errors


class Gate:
    """Decides which model a site uses. Use it only while the site's folder is claimed."""

    def __init__(
        self, site: Path, context: TrainingContext, client: int, note: Callable[[str], None]
    ) -> None:
        self._site = site
        self._context = context
        self._client = client
        self._name = str(context.roster.names[client])
        self._note = note
        self._shelf = ModelShelf(site)

    def trial(self, offer: Offer) -> Verdict | None:
        """The verdict that `offer` would give. The model in use stays, and nothing is recorded."""
        verdicts = read_verdicts(self._site)
        in_use = verdicts[-1].in_use if verdicts else self._adopt()
        if (new := self._open_draft(self._write_draft(offer))) is None:
            return None
        return self._decide(offer, new, None if offer.replace else in_use, verdicts)

    def offer(self, offer: Offer) -> Verdict | None:
        """Put the models into use or hold them back. The same offer gets the same verdict again.

        There is no verdict if the method has only clients' own models, and this site has none.
        Nor is there one if the site's first model is outvoted.
        """
        verdicts = read_verdicts(self._site)
        in_use = verdicts[-1].in_use if verdicts else self._adopt()
        if offer.outvoted and in_use is None:
            self._note("Most sites hold the new model back, so this site has none in use yet.")
            return None
        draft = self._write_draft(offer)
        if (new := self._open_draft(draft)) is None:
            self._note("This site has trained no model of its own, so there is none to hand over.")
            if offer.replace:
                self._shelf.clear()
            if offer.replace or in_use is None:
                self._shelf.show(draft)
            return None
        last = verdicts[-1] if verdicts else None
        if last and _is_repeated(last, new.version(), offer):
            verdict = last
        else:
            verdict = self._decide(offer, new, None if offer.replace else in_use, verdicts)
            if not verdict.held_back:
                self._shelf.keep_draft(verdict.version)
            record_verdict(self._site, verdict)
        if verdict.held_back:
            self._pass_on_reading(verdict.in_use)
        self._shelf.show(self._shelf.folder(verdict.in_use))
        # The previous model stays for a `predict` that has begun with it.
        self._shelf.keep_only({verdict.in_use, verdict.best, verdict.previous})
        self._note(verdict.sentence)
        return verdict

    def _adopt(self) -> str | None:
        """The version of a model that the site had before its first verdict, if it had one."""
        try:
            version = TrainedRun(self._site).version()
        except InputError:
            return None
        self._shelf.adopt(version)
        return version

    def _write_draft(self, offer: Offer) -> Path:
        resolved = self._context.resolved
        draft = RunFolder(self._shelf.new_draft())
        write_inputs(draft, resolved)
        write_models(draft, resolved, offer.weights, offer.final_models, offer.rounds)
        return draft.path

    def _open_draft(self, draft: Path) -> TrainedRun | None:
        resolved = self._context.resolved
        if resolved.models[0] != "global" and not (draft / "clients").is_dir():
            return None
        device = resolved.layout.device
        return TrainedRun(draft, scenario=resolved.filled, site=self._name, device=device)

    def _decide(
        self, offer: Offer, run: TrainedRun, in_use: str | None, verdicts: list[Verdict]
    ) -> Verdict:
        scenario = self._context.resolved.scenario
        periods = run.tasks_of(self._name)[: max(offer.begun, 1)]
        held_out = self._rows(range(len(periods)), scenario.evaluation.split)
        holds_out = len(held_out) > 0
        if not holds_out:
            # A private site may train on all its rows. Privacy keeps a model from memorising them.
            held_out = self._rows(range(len(periods)), "train")
        new = _Scored(run.version(), run, held_out.errors(run))
        old = self._scored(in_use, held_out)
        best = new.version
        unlike: tuple[str, ...] = ()
        reason: Reason
        if offer.replace:
            reason = "ordered"
        elif old is None:
            reason = "first"
        elif not hold_own_rows(scenario):
            reason = "experiment"
        elif new.version != old.version and _was_in_use(new.version, verdicts):
            reason = "restored"
        elif not len(held_out):
            reason = "untested"
        else:
            added = [at for at, name in enumerate(periods) if name not in old.run.tasks]
            unseen = self._rows(added, "train")
            best = verdicts[-1].best if verdicts else old.version
            reason, best = self._test(held_out, unseen, new, old, best)
            unlike = _unlike_periods(held_out, unseen, old)
        if offer.outvoted and old and reason in ("no_worse", "untested"):
            reason = "outvoted"
            best = verdicts[-1].best if verdicts else old.version
        verdict = Verdict(
            time=timestamp(),
            period=periods[-1],
            version=new.version,
            in_use=old.version if old and reason in _HELD_BACK else new.version,
            previous=old.version if old else None,
            best=best,
            reason=reason,
            better=old is not None and is_clearly_lower(new.errors, old.errors, held_out.units),
            unlike=unlike,
            score=held_out.score_name,
            rows=len(held_out),
            held_out=holds_out,
            new_score=held_out.score(new.errors),
            previous_score=held_out.score(old.errors) if old else None,
            sentence="",
        )
        return verdict.model_copy(update={"sentence": _sentence(verdict)})

    def _test(
        self, held_out: OwnRows, unseen: OwnRows, new: _Scored, old: _Scored, best_so_far: str
    ) -> tuple[Reason, str]:
        """The reason for the verdict, and the version that is the best after it.

        `unseen` are the training rows that only the new model has learned from.
        """
        best = old if best_so_far == old.version else self._scored(best_so_far, held_out) or old
        evidence = Evidence(
            new=new.errors,
            in_use=old.errors,
            best=best.errors,
            units=held_out.units,
            periods=held_out.rows.task,
            kind=held_out.kind,
        ).tamed()
        reason = judge(evidence)
        if reason == "no_worse" and len(np.unique(held_out.units)) < FEW_UNITS:
            reason = self._test_with_training_rows(evidence, held_out, unseen, new, old)
        is_best = reason == "no_worse" and evidence.new.mean() <= evidence.best.mean()
        return reason, new.version if is_best else best.version

    def _test_with_training_rows(
        self, evidence: Evidence, held_out: OwnRows, unseen: OwnRows, new: _Scored, old: _Scored
    ) -> Reason:
        """A second test, for a site whose held-out rows are too few to tell a fall from chance."""
        # These rows flatter the new model, so one that is worse even with them is worse.
        rows = held_out.joined(unseen)
        if _has_risen(rows.errors(new.run), rows.errors(old.run), rows.units):
            return "worse"
        # Those of earlier periods flatter the old model, so they can only confirm a collapse.
        earlier = evidence.periods != evidence.periods[-1]
        if not earlier.any():
            return "no_worse"
        margin = _collapse(evidence.in_use[earlier], evidence.kind)
        if (evidence.new - evidence.in_use)[earlier].mean() <= margin:
            return "no_worse"
        newest = self._context.roster.orders[self._client].index(int(evidence.periods[-1]))
        rows = self._rows(range(newest), "train")
        is_lost = is_worse(rows.errors(new.run), rows.errors(old.run), rows.units, margin)
        return "forgot" if is_lost else "no_worse"

    def _rows(self, positions: Iterable[int], split: Split) -> OwnRows:
        return OwnRows.of(self._context, self._client, list(positions), split)

    def _scored(self, version: str | None, rows: OwnRows) -> _Scored | None:
        """None if there is no such model, or if it can no longer answer."""
        if version is None:
            return None
        try:
            run = self._open(version)
            return _Scored(version, run, rows.errors(run))
        except InputError as error:
            self._note(f"The earlier model {version} cannot be used any more: {error}")
            return None

    def _open(self, version: str) -> TrainedRun:
        device = self._context.layout.device
        return TrainedRun(self._shelf.folder(version), site=self._name, device=device)

    def _pass_on_reading(self, version: str) -> None:
        """A model that stays in use must read the site's files as they are written now."""
        data = self._context.resolved.filled.data
        old = self._open(version)
        if old.scenario.data != data:
            text = dump_scenario(old.scenario.model_copy(update={"data": data}))
            RunFolder(old.path).write_text("scenario.yaml", text)


def _is_repeated(last: Verdict, version: str, offer: Offer) -> bool:
    return last.version == version and (last.reason == "ordered" or not offer.replace)


def _was_in_use(version: str, verdicts: list[Verdict]) -> bool:
    return any(version in (verdict.in_use, verdict.previous) for verdict in verdicts)


def _unlike_periods(held_out: OwnRows, unseen: OwnRows, old: _Scored) -> tuple[str, ...]:
    """The periods that are new to the old model, and on which it collapses. They may be faulty."""
    tasks = held_out.context.catalog.tasks
    names = set(old.run.tasks)
    learned = [at for at, task in enumerate(tasks) if str(task.name) in names]
    known = np.isin(held_out.rows.task, learned)
    if not known.any() or old.run.needs_task:
        return ()
    usual = old.errors[known]
    limit = usual.mean() + _collapse(usual, held_out.kind)
    errors = unseen.errors(old.run)
    periods = held_out.context.streams.periods
    unlike = []
    for task in np.unique(unseen.rows.task).tolist():
        name = str(tasks[task].name)
        rows = unseen.rows.task == task
        if periods:  # Late rows of other periods say nothing of this one.
            rows &= np.array(periods.names)[periods.codes[unseen.rows.index]] == name
        collapses = rows.any() and errors[rows].mean() > limit
        if collapses and is_harder(errors[rows], unseen.units[rows], usual, held_out.units[known]):
            unlike.append(name)
    return tuple(unlike)


def _sentence(verdict: Verdict) -> str:
    why = _WHY[verdict.reason].format(previous=verdict.previous, best=verdict.best)
    if verdict.held_back:
        said = (
            f"Model {verdict.version} is held back, because {why}. {verdict.in_use} stays in use."
        )
    else:
        said = f"Model {verdict.version} is now in use: {why}."
    if not verdict.rows:
        return said
    new = "not finite" if verdict.new_score is None else f"{verdict.new_score:.4g}"
    which = "held-out" if verdict.held_out else "training"
    scores = f"On {verdict.rows:,} {which} rows its {verdict.score} is {new}"
    if verdict.previous_score is not None:
        scores += f", and that of {verdict.previous} is {verdict.previous_score:.4g}"
    return f"{said} {scores}."
