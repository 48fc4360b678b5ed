"""Resolves a scenario's `privacy`, and refuses each choice that the guarantee would not cover."""

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from fedcl.core.errors import InputError
from fedcl.core.formatting import count
from fedcl.core.options import Component, declared
from fedcl.data import Catalog, Roster
from fedcl.data.own.source import Files
from fedcl.methods import BaseStrategy, Layout
from fedcl.methods.capabilities import Capabilities, has
from fedcl.models.freezing import FrozenBatchNorm
from fedcl.privacy.mechanism import Exposure, Mechanism
from fedcl.privacy.methods import check_method
from fedcl.privacy.sums import ReleasesSums
from fedcl.scenario.schema import Scenario
from fedcl.schedule import Timeline
from fedcl.schedule.schedules import Sync
from fedcl.strategies import FedAvg, FedProx
from fedcl.strategies.shared.summed_step import SummedStep

_Refusals = list[tuple[object, str, str]]
"""For each choice: whether it was made, its key, and why it cannot be."""


def check_private_choices(scenario: Scenario, clients: int) -> None:
    """Make the refusals that need no data but the number of `clients`."""
    if (privacy := scenario.privacy) is None:
        return
    for method in (scenario.strategy, *scenario.learner.parts):
        check_method(method, privacy.unit)
    schedule = scenario.schedule
    unplanned = "privacy needs to know how many rounds each client will train for"
    _refuse(
        [
            (
                not _keeps(schedule, privacy.guarantee.clips),
                "schedule",
                f"{unplanned}. Use 'sync'.",
            ),
            (schedule.boundaries.own_clock, "schedule.boundaries", f"{unplanned}. Use 'shared'."),
            (
                scenario.clients.partition.copies,
                "clients.partition",
                "each client would spend a whole budget on the same rows. Use 'iid'.",
            ),
        ]
    )
    _refuse(
        _of_examples(scenario)
        if privacy.guarantee.clips == "example"
        else _of_clients(scenario, clients)
    )
    if privacy.unit == "group":
        _refuse(_of_groups(scenario))
    if privacy.noise == "distributed":
        _refuse(_of_shared_noise(scenario))


def resolve_privacy(
    scenario: Scenario, catalog: Catalog, roster: Roster, timeline: Timeline, real: bool
) -> Mechanism | None:
    """The run's mechanism, if it is private. `real` is true of real sites and their server."""
    if (privacy := scenario.privacy) is None:
        return None
    check_private_choices(scenario, len(roster.names))
    shares_rows = not declared(scenario.tasks, "disjoint") or scenario.data.repeats_rows
    revisits = any(part.overrides("positions") for part in scenario.learner.parts)
    if privacy.guarantee.clips == "example" and shares_rows and revisits:
        raise InputError(
            f"'{scenario.tasks.kind}' may put a row in several tasks, so '{scenario.learner.kind}' "
            "could draw it twice for one batch, which privacy does not allow for. Use 'lwf'.",
            "learner",
        )
    rows = scenario.data.declared_rows or round(float(np.mean(roster.sizes[roster.sizes > 0])))
    strategy = scenario.strategy
    is_distributed = privacy.noise == "distributed"
    exposure = Exposure(
        rows=rows,
        groups=_usual_groups(scenario, catalog) if privacy.unit == "group" else None,
        sampled=scenario.clients.sampling.size(len(roster.names)),
        shares_rows=shares_rows,
        revisits=revisits,
        once=not strategy.trains,
        first_tasks=catalog.record.get("agreement", {}).get("began") or len(catalog.tasks),
        honest_sites=scenario.secure.min_clients if scenario.secure and is_distributed else 1,
        sums_share=strategy.sums_share if isinstance(strategy, ReleasesSums) else 0,
        has_scores=privacy.guarantee.clips == "example" and _has_bounded_score(scenario, catalog),
    )
    seed = None if real else scenario.seed
    training = scenario.training
    return Mechanism(
        privacy, catalog, roster, timeline, training=training, exposure=exposure, seed=seed
    )


def private_strategy(strategy: BaseStrategy, mechanism: Mechanism) -> BaseStrategy:
    """The strategy in the form that adds the noise which the steps do not."""
    if isinstance(strategy, ReleasesSums):
        return strategy.with_noise(mechanism)
    if mechanism.is_distributed:
        return SummedStep.in_place_of(strategy.kind, mechanism)
    return strategy


def _usual_groups(scenario: Scenario, catalog: Catalog) -> int | None:
    assert isinstance(scenario.data, Files)
    public = scenario.data.public
    return public.groups if public else catalog.record["agreement"].get("groups")


def _has_bounded_score(scenario: Scenario, catalog: Catalog) -> bool:
    """Accuracy is bounded, and a squared error can be cut off. See `privacy/scores.py`."""
    is_usual = scenario.objective is None and scenario.model.objective.has_head
    return is_usual and catalog.outputs > 0 and catalog.target_kind in (None, "numbers")


def privacy_notes(scenario: Scenario, mechanism: Mechanism) -> list[str]:
    """What the user should know about the guarantee."""
    by_example = mechanism.options.unit == "example"
    data = scenario.data
    notes = []
    units = mechanism.units
    if mechanism.options.delta * units >= 1:
        notes.append(f"privacy.delta should be far below 1/{units}, or the guarantee means little.")
    if isinstance(data, Files) and data.public is None:
        notes.append(
            "The labels, columns, scaling and numbers of rows are read from the data, and privacy "
            "does not cover them. Declare them under data.public, as real sites must."
        )
    if isinstance(data, Files) and data.group and by_example:
        notes.append(f"Privacy covers each row by itself, and not all rows of one '{data.group}'.")
    if mechanism.by_group and len(mechanism.task_steps) > mechanism.tasks_per_unit:
        notes.append(
            f"Each group's budget lasts for {count(mechanism.tasks_per_unit, 'task')}, and it then "
            "sits out. privacy.tasks_per_group sets that when a run begins."
        )
    return notes


def _of_examples(scenario: Scenario) -> _Refusals:
    training = scenario.training
    data = scenario.data
    assert scenario.privacy is not None
    by_group = scenario.privacy.unit == "group"
    mixed = "one row could decide which others are trained on, and privacy cannot cover that"
    return [
        (
            not _keeps(scenario.clients.sampling, "example"),
            "clients.sampling",
            "a private site tells neither its loss nor its rows. Use 'uniform' or 'round-robin'.",
        ),
        (scenario.tasks.drift, "tasks.drift", mixed),
        (scenario.tasks.moved_share, "tasks.blur", mixed),
        (
            training.class_weights != "none",
            "training.class_weights",
            "they follow from a client's counts of labels, which privacy does not cover",
        ),
        (
            training.precision != "full",
            "training.precision",
            "privacy needs full precision, or a clipped gradient could pass its bound",
        ),
        (
            isinstance(data, Files) and data.length and not by_group,
            "data.window",
            "one row is in several windows, and privacy.unit: example bounds the effect of only "
            "one. Name data.group, and use the unit 'group'.",
        ),
        (
            isinstance(scenario.strategy, ReleasesSums)
            and scenario.strategy.sums_share
            and scenario.privacy.epsilon is None,
            "privacy.epsilon",
            f"'{scenario.strategy.kind}' spends a share of the budget, so give one",
        ),
    ]


def _of_groups(scenario: Scenario) -> _Refusals:
    data = scenario.data
    if not (isinstance(data, Files) and data.group):
        return [(True, "data.group", "name the column that says whose each row is")]
    partition = scenario.clients.partition
    return [
        (
            data.public and data.public.groups is None,
            "data.public.groups",
            "say roughly how many groups a client trains on in one task",
        ),
        (
            any(part.kind == "joint" for part in scenario.learner.parts),
            "learner",
            "a group pays for tasks in their order, and 'joint' has none. Use 'cumulative'.",
        ),
        (
            not partition.by_column and partition.kind != "iid",
            "clients.partition",
            f"'{partition.kind}' would deal one group's rows to several clients. Use 'iid'.",
        ),
        (
            data.public and data.length and len(data.time or ()) > 1,
            "data.time",
            "under data.public, windows of groups need the time in one column",
        ),
    ]


def _of_shared_noise(scenario: Scenario) -> _Refusals:
    strategy = scenario.strategy
    training = scenario.training
    trains = strategy.trains
    one_step = training.batch_size == "full" and (training.steps or training.epochs) == 1
    hooks = "penalty", "gradient", "after_step", "learning_rate"
    return [
        (not scenario.secure, "secure_aggregation", "shares of noise add up only in a secure sum"),
        (
            trains and type(strategy) not in (FedAvg, FedProx),
            "strategy",
            "shares of noise need 'fedavg', 'fedprox' or a closed-form head",
        ),
        (
            trains and not one_step,
            "training.batch_size",
            "shares of noise are proved for one step on all rows in each round. Set this to "
            "'full', and raise schedule.rounds_per_task to about 20.",
        ),
        (
            trains and training.clip_norm,
            "training.clip_norm",
            "with shares of noise, only privacy.clip clips",
        ),
        (
            any(has(part, *hooks) for part in scenario.learner.parts),
            "learner",
            "with shares of noise the server takes the steps. Use 'cumulative' or 'lwf'.",
        ),
    ]


def _of_clients(scenario: Scenario, clients: int) -> _Refusals:
    schedule = scenario.schedule
    over_selects = isinstance(schedule, Sync) and schedule.over_selection > 1
    has_quorum = isinstance(schedule, Sync) and (schedule.quorum or 1) > 1
    alone = "under privacy.unit: client no client's part in a round may depend on the others"
    return [
        (
            not _keeps(scenario.clients.sampling, "client"),
            "clients.sampling",
            f"{alone}. Use 'uniform'.",
        ),
        (over_selects, "schedule.over_selection", alone),
        (has_quorum, "schedule.quorum", alone),
        (
            scenario.secure and scenario.clients.sampling.size(clients) < clients,
            "clients.sampling",
            f"{alone}, and a secure sum needs several. Let all clients train in each round.",
        ),
        (
            scenario.secure and not _downloads_are_the_global_model(scenario),
            "compression.down",
            "the server cannot clip a secure sum again, so clients must start from its exact model",
        ),
    ]


def _downloads_are_the_global_model(scenario: Scenario) -> bool:
    downlink = scenario.compression.channel("down")
    return downlink.exact or downlink.follows


def check_private_model(mechanism: Mechanism, layout: Layout, capabilities: Capabilities) -> None:
    """Raise InputError if the model would let out more of a row than the mechanism bounds."""
    if mechanism.once:
        _check_features(layout)
    else:
        _refuse(_of_model(mechanism.clips, layout, capabilities))


def _check_features(layout: Layout) -> None:
    for path, layer in layout.module.named_modules():
        if isinstance(layer, _BatchNorm) and not layer.track_running_stats:
            raise InputError(
                f"its layer '{path}' normalises each row by the others of its batch, so privacy "
                "cannot bound what one row does. Use LayerNorm, or stored statistics.",
                "model",
            )


def _of_model(unit: str, layout: Layout, capabilities: Capabilities) -> _Refusals:
    layers = layout.module.modules()
    normalises = any(
        isinstance(layer, _BatchNorm) and not isinstance(layer, FrozenBatchNorm) for layer in layers
    )
    # Under the unit `client`, a client may keep such statistics to itself.
    written = set(layout.trace.written)
    if unit == "client":
        sent = set(capabilities.shared).intersection(layout.buffers)
        written = written & sent
        normalises = normalises and bool(sent)
    rewires = any(capabilities.having[hook] for hook in ("effective", "forward", "frozen"))
    return [
        (
            normalises,
            "model",
            "BatchNorm's statistics mix rows and would be sent without noise, so privacy cannot "
            "cover them. Use GroupNorm or LayerNorm, or freeze those layers.",
        ),
        (
            written,
            "model",
            f"it writes to '{min(written, default='')}' as it trains, which privacy cannot cover",
        ),
        (
            capabilities.bounds is not None or layout.settles,
            "learner",
            "under privacy every update must hold the same tensors, and here they grow or settle",
        ),
        (
            unit == "example" and rewires,
            "learner",
            "gradients of single rows cannot be taken through `effective`, `forward` or `frozen`",
        ),
        (
            unit == "example" and (layout.model.personal_constants or layout.model.variants > 1),
            "model",
            "gradients of single rows cannot be taken through masks that change. Use one mask.",
        ),
    ]


def _keeps(component: Component, unit: str) -> bool:
    """Whether the component declares that it keeps the guarantee for this unit."""
    return unit in (declared(component, "privacy_units") or ())


def _refuse(choices: _Refusals) -> None:
    for made, key, cause in choices:
        if made:
            raise InputError(cause, key)
