"""The tables that name the slow clients and the causes of waste, and who was never merged."""

from heapq import nlargest

from fedcl.core.formatting import count, duration, size
from fedcl.report.downsampling import natural
from fedcl.report.formatting import plain
from fedcl.report.page import HtmlTable
from fedcl.report.timeline import JobHistory

MOST_NAMED = 5
CAUSES = {
    "late": "missed the deadline, or came after the round had enough",
    "stale": "was trained from too old a model",
    "dropped": "was lost to drop-out",
    "rejected": "held values that are not finite, or the wrong tensors",
    "abandoned": "arrived in a round that missed its quorum",
    "empty": "had no rows to train on",
    "unfinished": "was under way when the run ended",
}


def slowest(jobs: JobHistory) -> HtmlTable | None:
    """The clients whose jobs took longest, if the clients differ in that."""
    paces = {name: tally.pace for name, tally in jobs.clients.items() if tally.pace}
    if len(paces) < 2 or max(paces.values()) < 1.1 * min(paces.values()):
        return None
    rows = []
    for name in nlargest(MOST_NAMED, paces, paces.__getitem__):
        tally = jobs.clients[name]
        pace = ("over " if tally.is_bound else "") + duration(tally.pace)
        rows.append((name, pace, f"{tally.merged:,} of {tally.jobs:,}"))
    middle = duration(sorted(paces.values())[len(paces) // 2])
    caption = (
        f"The {len(rows)} slowest of {count(len(paces), 'client')}, from download to upload. "
        f"The median client takes {middle}."
    )
    return HtmlTable("Slowest clients", rows, ("client", "a job takes", "jobs merged"), 2, caption)


def waste(jobs: JobHistory) -> HtmlTable | None:
    """The jobs that were not merged and their bytes, by cause."""
    rows = [
        (outcome, CAUSES.get(outcome, ""), f"{jobs.ended(outcome):,}", size(sent))
        for outcome, sent in jobs.bytes.most_common()
        if outcome != "merged"
    ]
    titles = ("outcome", "the job", "jobs", "bytes")
    return HtmlTable("Waste by cause", rows, titles, 2) if rows else None


def never_merged(jobs: JobHistory, finished: bool) -> list[str]:
    """A sentence that names the clients which trained on rows, and always in vain."""
    names = [
        name
        for name, tally in jobs.clients.items()
        if tally.jobs > tally.empty and not tally.merged
    ]
    if not names or not finished:
        return []
    noun = "clients" if len(names) > 1 else "client"
    who = f"{noun} {plain(sorted(names, key=natural))}"
    return [f"No update of {who} was merged, so that data never reached the model."]
