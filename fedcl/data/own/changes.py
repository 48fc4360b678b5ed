"""The record of what changed when a period opened, as sentences."""

from collections.abc import Mapping

from fedcl.core.formatting import count
from fedcl.data.own.terms import Agreement


def of_rows(earlier: Agreement, now: Agreement) -> list[str]:
    """A sentence for each earlier task of each earlier client whose rows are not as they were."""
    sentences = []
    for client, had in earlier.digests.items():
        for task in (task.name for task in earlier.tasks):
            before = earlier.rows[client].get(task, 0)
            rows = now.rows.get(client, {}).get(task, 0)
            if rows == before and had.get(task) in (0, now.digests.get(client, {}).get(task)):
                continue
            what = "were corrected"
            if rows != before:
                how = "more" if rows > before else "fewer"
                what = f"have changed, with {count(abs(rows - before), 'training row')} {how}"
            whose = (f" of client {client}" if client else "") + (
                f" in task {task}" if task else ""
            )
            sentences.append(f"After task {earlier.tasks[-1].name or 0}, the rows{whose} {what}.")
    return sentences


def of_periods(earlier: Agreement | None, now: Agreement, homes: Mapping[str, str]) -> list[str]:
    """What the new tasks have brought. `homes` has the task that takes each period's rows."""
    names = [task.name for task in now.tasks]
    start = len(earlier.tasks) if earlier else 1
    sentences = [
        f"Period {period} did not open, so its rows are trained with {task}."
        for period, task in sorted(homes.items())
        if task not in ("", period)
    ]
    sentences += of_labels(now, start)
    sentences += [
        f"Task {names[at]} brings the category '{value}' of '{column}'."
        for column, value, at in now.added_inputs
        if at >= start
    ]
    sentences += [
        f"The column '{column}' begins to vary in task {names[at]}, and is an input from then on."
        for column, at in now.scaled_from.items()
        if at is not None and at >= start
    ]
    was_aside = earlier.set_aside if earlier else {}
    sentences += [
        f"The new rows of client {client} in {period} are set aside until they change."
        for client, periods in now.set_aside.items()
        for period in periods
        if period not in was_aside.get(client, ())
    ]
    return sentences


def of_labels(now: Agreement, start: int) -> list[str]:
    """A sentence for each label that came with the task at `start`, or with a later one."""
    return [
        f"Task {task.name} brings the label '{label}'."
        for before, task in zip(now.tasks[start - 1 :], now.tasks[start:], strict=False)
        for label in now.labels[before.known : task.known]
    ]
