"""From a scenario's `data`, `tasks` and `clients` to streams."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data.catalog import Catalog, Indices, Roster
from fedcl.data.examples import Examples
from fedcl.data.holdings import Dealer, Holdings
from fedcl.data.orders import Orders, draw_orders
from fedcl.data.outputs import lay_out
from fedcl.data.partitions import Partition
from fedcl.data.reader import Reader
from fedcl.data.scaling import Scaling
from fedcl.data.sources import Source
from fedcl.data.streams import Streams
from fedcl.data.tasks import Cut, Tasks


def build_streams(
    source: Source, tasks: Tasks, partition: Partition, clients: int, seed: int
) -> Streams:
    """Loads the data, cuts it into tasks, and deals each task to the clients that have it."""
    if clients < 1:
        raise InputError("there must be at least one client", "clients.count")
    examples = source.load(seed)
    if partition.needs_labels and not examples.label_names:
        raise InputError(
            f"'{partition.kind}' deals rows by label, and this data has none. Use iid or quantity.",
            "clients.partition.kind",
        )
    cuts = tasks.cut(examples, seed)
    transform = tasks.transform(examples, seed)
    orders = draw_orders(tasks.order, len(cuts), tasks.per_client, clients, seed)
    table = _as_table(orders)

    # A shared order deals even the tasks that nobody reaches, so that the validation rows, and
    # with them the scaling, stay the same when `per_client` is raised.
    holders = (
        np.arange(clients) if tasks.order == "shared" else np.nonzero(table == task)[0]
        for task in range(len(cuts))
    )
    dealer = Dealer(examples, partition, source.validation_fraction, clients, seed)
    holdings = _deal(dealer, cuts, holders)

    scaling = Scaling(examples.full_scale)
    if source.standardize:
        scaling = Scaling.standardizing(examples, _training_rows(examples, holdings.values()))
    outputs = lay_out([cut.classes for cut in cuts], examples.label_names, tasks.setting)
    catalog = Catalog(
        input_shape=examples.input_shape,
        setting=tasks.setting,
        tasks=outputs.tasks,
        output_names=outputs.names,
        binary=examples.binary and not source.standardize,
        record=_record(examples, scaling, source.binarize),
    )
    roster = Roster(tuple(range(clients)), orders, _sizes(table, holdings))
    reader = Reader.of(examples, outputs.targets, scaling, transform)
    return Streams(catalog, roster, holdings, reader)


def _as_table(orders: Orders) -> Indices:
    """Task by client and position; -1 past the end of a shorter order."""
    longest = max(map(len, orders))
    return np.array([order + (-1,) * (longest - len(order)) for order in orders], dtype=np.int64)


def _deal(dealer: Dealer, cuts: list[Cut], holders: Iterable[Indices]) -> dict[int, Holdings]:
    dealt: dict[tuple[int, bytes], Holdings] = {}
    holdings = {}
    for task, (cut, own) in enumerate(zip(cuts, holders, strict=True)):
        if not len(own):
            continue
        if dealer.examples.is_test[cut.rows].all():
            raise InputError(f"task {task} has no training rows in this data", "tasks")
        key = (cut.place, own.tobytes())
        if key not in dealt:
            dealt[key] = dealer.deal(cut.rows, own, cut.place)
        holdings[task] = dealt[key]
    return holdings


def _sizes(table: Indices, holdings: dict[int, Holdings]) -> Indices:
    sizes = np.zeros_like(table)
    for task, held in holdings.items():
        clients, positions = np.nonzero(table == task)
        sizes[clients, positions] = held["train"].sizes[clients]
    return sizes


def _training_rows(examples: Examples, holdings: Iterable[Holdings]) -> Indices:
    """The rows that no task scores."""
    scored = examples.is_test.copy()
    for held in holdings:
        scored[held["validation"].rows] = True
    if scored.all():
        raise InputError(
            "every training row is a validation row in some task, so none is left to "
            "standardise with",
            "data.validation_fraction",
        )
    return np.flatnonzero(~scored)


def _record(examples: Examples, scaling: Scaling, binarize: bool) -> dict[str, Any]:
    files = dict(examples.files)
    return {
        "fingerprint": hashlib.sha256(json.dumps(list(files.items())).encode()).hexdigest(),
        "labels": list(examples.label_names),
        "columns": list(examples.columns),
        "scaling": {"binarize": binarize, **scaling.record()},
        "files": files,
    }
