"""The record of how rows that a run has already seen differ at an extension."""

from collections.abc import Mapping

from fedcl.core.formatting import count
from fedcl.data.own.terms import Agreement

ByCell = Mapping[str, Mapping[str, int]]
"""A number for each client and task."""


def describe_changes(earlier: Agreement, rows: ByCell, digests: ByCell) -> list[str]:
    """A sentence for each earlier task of each earlier client whose rows are not as they were."""
    sentences = []
    for client, had in earlier.digests.items():
        for task in (task.name for task in earlier.tasks):
            before = earlier.rows[client].get(task, 0)
            now = rows.get(client, {}).get(task, 0)
            if now == before and had.get(task) in (0, digests.get(client, {}).get(task)):
                continue
            what = "were corrected"
            if now != before:
                how = "more" if now > before else "fewer"
                what = f"have changed, with {count(abs(now - before), 'training row')} {how}"
            whose = (f" of client {client}" if client else "") + (
                f" in task {task}" if task else ""
            )
            sentences.append(f"After task {earlier.tasks[-1].name or 0}, the rows{whose} {what}.")
    return sentences
