"""Inputs that are known only once the answer is, and that `fedcl init` therefore leaves out.

Such a column does more than predict well. The answer follows from it by a rule, next to without
exception: a shallow tree on codes and flags, a cut through one number, or a sum or a product.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu
from sklearn.tree import DecisionTreeClassifier

from fedcl.data.catalog import Indices
from fedcl.data.naming import column_key
from fedcl.data.own.records import Records
from fedcl.data.record import flag_count

Values = NDArray[np.float64]
Columns = Mapping[str, Values]

_LEAST_ROWS = 100
_MOST_ROWS = 10_000
_LEAST_ERRORS = 15
"""With fewer rows outside the most common label, a rule may fit by chance."""
_MOST_CODES = 20
_MOST_PARTS = 6
_EXACT = 0.95
_EASY = 0.75
_SOME = 0.05
"""Shares of the baseline's error that a tree removes on rows that it was not fitted to."""
_SPANS = {"time", "days", "weeks", "months", "years", "duration"}
_FOLLOW_UPS = {"follow", "followup", "futime", "survival", "surv", "os"}
_EVENTS = {"event", "death", "dead", "died", "deceased", "survived", "relapse", "censored"}
_FILLERS = {"up", "to", "of", "in", "until", "last", "n", "overall"}


@dataclass(frozen=True)
class Giveaway:
    """Columns, and how they give the answer away."""

    columns: tuple[str, ...]
    reason: str
    is_all: bool = False
    """Whether these are measurements, without which nothing would be left to learn."""


def find_giveaways(records: Records, training: Indices) -> list[Giveaway]:
    """What gives the answer away in a sample of a table's `training` rows."""
    if not records.features or len(training) < _LEAST_ROWS:
        return []
    rows = _sample(records, training)
    values = np.asarray(records.values)[rows]
    numbers = {n: values[:, at] for at, n in enumerate(records.numeric) if n not in records.encoded}
    targets = [] if records.targets is None else list(records.targets[rows].T)
    flags = flag_count(records.target_kind, len(targets))
    found = [giveaway for target in targets[flags:] for giveaway in _formulas(numbers, target)]
    all_labels = [values.astype(np.int64) for values in targets[:flags]]
    if "label" in records.roles:
        all_labels.append(records.role("label").codes[rows])
    categories = {n: groups.codes[rows].astype(float) for n, groups in records.categories.items()}
    for labels in all_labels:
        if len(labels) - np.bincount(labels).max() >= _LEAST_ERRORS:
            found += _of_label(numbers, categories, labels)
    return found


def follow_up_times(records: Records, training: Indices, label: str) -> list[Giveaway]:
    """The columns that say how long a row was watched until its event, or until the study ended.

    No values tell such a column from an honest risk factor, so its name has to.
    """
    labels = records.role("label").codes[training]
    if not 2 <= len(np.unique(labels)) <= 3:
        return []
    is_usual = labels == np.bincount(labels).argmax()
    is_event = not _EVENTS.isdisjoint(column_key(label).split())
    found = []
    for at, name in enumerate(records.numeric):
        words = set(column_key(name).replace(".", " ").split()) - _FILLERS
        if not (words - _EVENTS and words <= _SPANS | _FOLLOW_UPS | _EVENTS):
            continue
        values = np.asarray(records.values)[training, at]
        if len(np.unique(values)) <= _MOST_CODES:
            continue
        if is_event or words - _SPANS or _tells_apart(values[is_usual], values[~is_usual]):
            found.append(Giveaway((name,), "it may be a time that ends with the outcome"))
    return found


def _tells_apart(some: Values, others: Values) -> bool:
    """Whether the two are ordered one way in seven pairs of ten, and not by chance."""
    some, others = (values[~np.isnan(values)] for values in (some, others))
    if not (len(some) and len(others)):
        return False
    test = mannwhitneyu(some, others)
    return bool(abs(test.statistic / len(some) / len(others) - 0.5) > 0.2 and test.pvalue < 1e-3)


def _sample(records: Records, rows: Indices) -> Indices:
    """Some of the rows in random order. Rare labels keep theirs."""
    rows = np.random.default_rng(0).permutation(rows)
    labels = records.role("label").codes[rows]
    sizes = np.bincount(labels)
    chances = np.maximum(_MOST_ROWS / len(rows), _LEAST_ROWS / np.maximum(sizes, 1))
    return rows[np.random.default_rng(1).random(len(rows)) < chances[labels]]


def _of_label(numbers: Columns, categories: Columns, labels: Indices) -> Iterator[Giveaway]:
    codes = dict(categories) | {name: _as_codes(values) for name, values in numbers.items()}
    plain = dict(numbers)

    def skill_without(names: tuple[str, ...]) -> float:
        rest = {name: codes[name] for name in categories if name in codes and name not in names}
        return _label_skill(rest, {n: v for n, v in plain.items() if n not in names}, labels)[0]

    while names := _rule(codes, labels):
        # Where the other columns do almost as well, the table is merely an easy one.
        if len(names) > 1 and _EASY < skill_without(names) < _EXACT:
            break
        subject = "them" if len(names) > 1 else "it"
        yield Giveaway(names, f"the label follows from {subject}")
        for name in names:
            del codes[name]
            plain.pop(name, None)
    if cuts := tuple(name for name, values in plain.items() if _is_cut(values, labels)):
        reason = "the label is a cut through its values"
        is_all = skill_without(cuts) < _SOME
        yield from (Giveaway((name,), reason, is_all) for name in cuts)


def _as_codes(values: Values) -> Values:
    """A few values as they are. A measurement only as missing, zero or neither."""
    distinct = np.unique(values[~np.isnan(values)])
    is_whole = (distinct == distinct.round()).all()
    if len(distinct) > (_MOST_CODES if is_whole else _MOST_CODES // 2):
        return np.where(np.isnan(values), values, values != 0)
    return values


def _rule(codes: Columns, labels: Indices) -> tuple[str, ...]:
    """The few columns from which a shallow tree gets the labels right, if there are any."""
    skill, used = _label_skill(codes, {}, labels)
    if skill < _EXACT:
        return ()
    for name in list(used):  # A tree spends its spare leaves on the exceptions.
        fewer = {other: codes[other] for other in used if other != name}
        if _label_skill(fewer, {}, labels)[0] >= max(skill - 0.01, _EXACT):
            used.remove(name)
    return tuple(used) if len(used) <= _MOST_PARTS else ()


def _label_skill(codes: Columns, numbers: Columns, labels: Indices) -> tuple[float, list[str]]:
    """The share of the baseline's errors that a shallow tree avoids, and the columns that it uses.

    Each half of the rows is scored by a tree of the other half.
    """
    names = [*codes, *numbers]
    if not names:
        return 0.0, []
    labels = np.unique(labels, return_inverse=True)[1]
    first = np.arange(len(labels)) % 2 == 0
    errors = 0
    weights = np.zeros(len(names))
    for fitted in (first, ~first):
        ordered = [_ordered_by_label(values, labels, fitted) for values in codes.values()]
        inputs = np.stack([*ordered, *map(_within_float32, numbers.values())], 1)
        tree = DecisionTreeClassifier(max_leaf_nodes=labels.max() + 1 + _MOST_PARTS, random_state=0)
        tree.fit(inputs[fitted], labels[fitted])
        errors += int(np.sum(tree.predict(inputs[~fitted]) != labels[~fitted]))
        weights += tree.feature_importances_
    skill = 1 - errors / (len(labels) - np.bincount(labels).max())
    return float(skill), [names[at] for at in np.argsort(weights, kind="stable") if weights[at]]


def _ordered_by_label(values: Values, labels: Indices, fitted: NDArray[np.bool_]) -> Values:
    """Each code as the mean label of its `fitted` rows, so that one cut parts any two sets."""
    codes = np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(codes, fitted)
    means = np.bincount(codes, labels * fitted) / np.maximum(sizes, 1)
    return np.where(sizes > 0, means, np.bincount(labels).argmax())[codes]


def _within_float32(values: Values) -> Values:
    return np.clip(np.nan_to_num(values, nan=-1e30), -1e30, 1e30)


def _is_cut(values: Values, labels: Indices) -> bool:
    """Whether each label is one range of the values, and no natural gap lies between the ranges."""
    known = np.flatnonzero(~np.isnan(values))
    order = known[np.lexsort((labels[known], values[known]))]
    cuts = np.flatnonzero(np.diff(labels[order]))
    if 2 * len(known) < len(values) or len(cuts) != len(np.unique(labels)) - 1:
        return False
    steps = np.diff(values[order])
    return bool((steps[cuts] > 0).all() and steps[cuts].max() < 0.1 * values[known].std())


def _formulas(numbers: Columns, target: Values) -> Iterator[Giveaway]:
    known = ~np.isnan(target)
    numbers = {name: values[known] for name, values in numbers.items()}
    target = target[known]
    names = _terms(numbers, target)
    kind = "sum"
    if not names and (target > 0).all():
        logs = {name: np.log(values) for name, values in numbers.items() if not (values <= 0).any()}
        names = _terms(logs, np.log(target))
        kind = "product"
    if names:
        yield Giveaway(names, f"the target is a {kind} of them")


def _terms(numbers: Columns, target: Values) -> tuple[str, ...]:
    """The few columns of which the target is a weighted sum, up to rounding."""
    numbers = {name: values for name, values in numbers.items() if np.isnan(values).mean() < 0.1}
    if not numbers:
        return ()
    inputs = np.stack(list(numbers.values()), 1)
    whole = ~np.isnan(inputs).any(1)
    if whole.sum() < 2 * len(numbers) + _LEAST_ERRORS or not target[whole].std():
        return ()
    inputs = inputs[whole] - inputs[whole].mean(0)
    inputs /= np.maximum(inputs.std(0), 1e-300)
    target = (target[whole] - target[whole].mean()) / target[whole].std()
    weights = np.linalg.lstsq(inputs, target)[0]
    names = tuple(name for name, weight in zip(numbers, weights, strict=True) if abs(weight) > 0.01)
    return names if (target - inputs @ weights).std() < 2e-3 and len(names) <= _MOST_PARTS else ()
