"""The combinations of a run's choices that cannot work, each with its reason."""

from itertools import permutations

from fedcl.core.errors import InputError
from fedcl.methods.capabilities import has
from fedcl.methods.layout import Layout
from fedcl.methods.method import Method
from fedcl.scenario import Scenario
from fedcl.schedule import Rules, Timeline

_ONE_METHODS_WORD = {
    "both give each task tensors of its own": ("task_weights",),
    "both compute the outputs their own way": ("forward", "predict"),
}


def check_combination(
    scenario: Scenario, layout: Layout, shared: tuple[str, ...], rules: Rules, timeline: Timeline
) -> None:
    methods = scenario.strategy, *scenario.learner.parts
    _check_strategy(scenario, shared)
    _check_methods(methods, layout)
    if scenario.strategy.uploads:
        _check_steps(methods, rules, timeline)
    _check_codecs(scenario)
    _check_rows(scenario)


def _check_strategy(scenario: Scenario, shared: tuple[str, ...]) -> None:
    strategy, schedule = scenario.strategy, scenario.schedule
    if schedule.kind not in strategy.schedules and ":" not in schedule.kind:
        allowed = " or ".join(strategy.schedules)
        raise InputError(f"'{strategy.kind}' only works under {allowed}", "schedule")
    if strategy.uploads and not shared:
        raise InputError(
            f"'{scenario.learner.kind}' keeps every tensor private, so '{strategy.kind}' has "
            "nothing to send. Use the strategy 'local'.",
            "learner",
        )


def _check_methods(methods: tuple[Method, ...], layout: Layout) -> None:
    for first, second in permutations(methods, 2):
        if reason := first.refuses(second) or _clash(first, second):
            raise InputError(
                f"'{first.kind}' cannot work with '{second.kind}': {reason}", "learner"
            )
    own_way = any(method.overrides("forward") for method in methods)
    if layout.model.objective.probe == "cluster" and not own_way:
        raise InputError(
            "a plain VAE has no clusters. Use 'probe', or the learner 'curl'.", "model.score"
        )


def _clash(first: Method, second: Method) -> str | None:
    for reason, hooks in _ONE_METHODS_WORD.items():
        if has(first, *hooks) and has(second, *hooks):
            return f"{reason}. Use one of them alone."
    return None


def _check_steps(methods: tuple[Method, ...], rules: Rules, timeline: Timeline) -> None:
    needy, ends = [method.kind for method in methods if method.in_step], timeline.ends
    if not needy or len(ends) == 1:
        return
    apart = any(
        own[:tasks].tolist() != ends[timeline.tasks.argmax(), :tasks].tolist()
        for own, tasks in zip(ends, timeline.tasks, strict=True)
    )
    if rules.rolling or timeline.own_clock or apart:
        raise InputError(
            f"'{needy[0]}' would merge what clients hold for different tasks. Use a sync "
            "schedule with shared boundaries, or the strategy 'local'.",
            "schedule" if rules.rolling else "schedule.boundaries",
        )


def _check_codecs(scenario: Scenario) -> None:
    strategy, compression = scenario.strategy, scenario.compression
    if strategy.serverless and not compression.channel("down").exact:
        raise InputError(f"'{strategy.kind}' has no server to download from", "compression.down")
    if strategy.serverless and compression.channel("up").sparsifies:
        raise InputError(
            f"under '{strategy.kind}' a neighbour does not hold the weights that a sparse update "
            "would be a difference from. Use float16 or int8.",
            "compression.up",
        )


def _check_rows(scenario: Scenario) -> None:
    if scenario.evaluation.split == "validation" and not scenario.data.validation_fraction:
        raise InputError(
            "there are no validation rows. Set data.validation_fraction.", "evaluation.split"
        )
    if scenario.strategy.needs_server_rows and not scenario.data.server_fraction:
        raise InputError(
            f"'{scenario.strategy.kind}' needs rows on the server. Set a share, such as 0.1.",
            "data.server_fraction",
        )
