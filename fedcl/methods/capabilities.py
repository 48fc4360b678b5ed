"""What methods ask of each other, and of the tasks, before they agree to run."""

from fedcl.core.errors import InputError
from fedcl.methods.layout import Layout
from fedcl.methods.method import Method


def has(method: Method, *hooks: str) -> bool:
    """Whether it has any of these hooks."""
    return any(map(method.overrides, hooks))


def alters_network(method: Method) -> bool:
    """Whether the outputs in training are other than the bare model's for the trained weights."""
    return has(method, "effective", "forward")


def keeps_own_model(method: Method) -> bool:
    """Whether its hooks leave each client with a model of its own, even if all tensors travel."""
    return has(method, "frozen", "forward", "predict")


def trains_own_way(method: Method) -> bool:
    """Whether it does more to a client's training than add a penalty."""
    return alters_network(method) or has(method, "loss", "gradient", "start_task", "end_task")


def require_task_labels(kind: str, layout: Layout) -> None:
    """For the `review` of a learner that scores each task with tensors of its own."""
    if layout.catalog.setting != "task" and len(layout.catalog.tasks) > 1:
        raise InputError(
            f"'{kind}' must be told a row's task. Use the setting 'task', or the learner "
            "'expert-gate'.",
            "tasks.setting",
        )
