"""Plain Flower clients, which take a whole `state_dict` and reply with another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedcl.client.messages import Reply
from fedcl.core.tensors import map_tensors
from fedcl.methods import BaseStrategy
from fedcl.network import WEIGHTS, Encoded
from fedcl.runtimes.remote.records import ARRAYS, CONFIG, EXAMPLES, from_record
from fedcl.scenario.resolved import ResolvedScenario


def only_weights_travel(strategy: BaseStrategy) -> bool:
    """Whether a client that knows nothing of the strategy can take its downloads and reply."""
    own = type(strategy)
    same = own.receive is BaseStrategy.receive and own.reply is BaseStrategy.reply
    return same and strategy.uploads == (WEIGHTS,)


def request(arrays: ArrayRecord, config: Mapping[str, Any]) -> RecordDict:
    """The content of a message to a plain client."""
    return RecordDict({ARRAYS: arrays, CONFIG: ConfigRecord(dict(config))})


def read_reply(resolved: ResolvedScenario, content: RecordDict) -> Reply:
    """A plain client's reply to a training message. Raises ValueError if it is not one."""
    records, figures = list(content.array_records.values()), _figures(content)
    if len(records) != 1:
        raise ValueError(f"it has {len(records)} ArrayRecords, not one")
    if not 0 <= figures.get(EXAMPLES, -1) < 1 << 48:
        raise ValueError(f"it has no '{EXAMPLES}' among its metrics")
    # It also returns the tensors that are frozen or tied, which are not merged.
    unmerged = set(resolved.layout.saved) - set(resolved.shared)
    entries = {n: e for n, e in from_record(records[0]).entries.items() if n not in unmerged}
    device = resolved.layout.device
    placed = map_tensors(lambda tensor: tensor.to(device), Encoded(entries))
    return Reply({WEIGHTS: placed}, int(figures[EXAMPLES]), 0, 0.0, 0)


def mean_metrics(contents: Sequence[RecordDict]) -> MetricRecord:
    """Each metric's mean by examples, over the replies that have it."""
    each = [own for own in map(_figures, contents) if 0 < own.get(EXAMPLES, 0) < math.inf]
    means = MetricRecord()
    for name in sorted({name for own in each for name in own} - {EXAMPLES}):
        having = [own for own in each if name in own]
        total = sum(own[EXAMPLES] for own in having)
        means[name] = sum(own[name] * own[EXAMPLES] for own in having) / total
    return means


def _figures(content: RecordDict) -> dict[str, float]:
    return {
        name: value
        for record in content.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }
