"""What a site's state folder says of the site: its model, what it has sent, and its budget."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from fedcl.core.errors import InputError
from fedcl.core.formatting import count, size
from fedcl.core.locking import is_locked
from fedcl.inference.in_use import Verdict, read_verdicts
from fedcl.migrations.records import read_owner

REVIEW = "review.json"
AUDIT = "audit.jsonl"

SiteStatus = dict[str, Any]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class PeriodScores(_Record):
    """The scores of a site's models on its rows of one period. None where there is none."""

    period: str
    rows: int
    in_use: float | None
    previous: float | None
    alone: float | None


class Alone(_Record):
    """The model in use, against one that was trained on the site's rows alone."""

    rows: int
    held_out: bool
    """False if the model in use has been trained on those rows."""
    in_use: float | None
    alone: float | None
    finding: Literal["better", "worse", "alike"]
    """How the model in use compares, beyond chance."""


class Drift(_Record):
    """A column whose values in one period are unlike its usual ones."""

    period: str
    column: str
    change: str
    """The end of a sentence, such as `is empty`."""


class Sent(_Record):
    """The totals of the audit log, by the kind of message."""

    messages: dict[str, int] = {}
    bytes: dict[str, int] = {}
    length: int = 0
    """How many bytes of the log have been counted."""


class Review(_Record):
    """What a site has measured on its own rows after its latest verdict. None of it is sent."""

    verdicts: int
    """How many verdicts there were."""
    offered: str
    """The version that the last of them was about."""
    periods: list[PeriodScores]
    alone: Alone | None
    drifts: list[Drift]
    sent: Sent

    def is_of(self, verdicts: list[Verdict]) -> bool:
        """Whether it was made after the last of these verdicts."""
        return len(verdicts) == self.verdicts and verdicts[-1].version == self.offered


def read_review(site: Path) -> Review | None:
    """The site's latest review, if it has made one."""
    try:
        return Review.model_validate_json((site / REVIEW).read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {site / REVIEW}: {error.strerror}") from None
    except ValidationError:
        cure = "Delete it, and the site writes it again after its next period."
        raise InputError(f"{site / REVIEW} is damaged. {cure}") from None


def read_sent(site: Path, review: Review | None) -> Sent:
    """All that the site has sent. Only the lines that came after the `review` are read."""
    path = site / AUDIT
    if not path.is_file():
        return Sent()
    known = review.sent if review and review.sent.length <= path.stat().st_size else Sent()
    messages = dict(known.messages)
    sizes = dict(known.bytes)
    length = known.length
    try:
        with path.open("rb") as file:
            file.seek(length)
            for line in filter(lambda line: line.endswith(b"\n"), file):
                entry = json.loads(line)
                kind = entry["kind"]
                arrays = sum(array["bytes"] for array in entry["arrays"].values())
                messages[kind] = messages.get(kind, 0) + 1
                sizes[kind] = sizes.get(kind, 0) + arrays + len(json.dumps(entry["header"]))
                length += len(line)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} cannot be read after byte {length:,}: {error}") from None
    return Sent(messages=messages, bytes=sizes, length=length)


def read_site_status(site: Path) -> SiteStatus:
    """What `fedcl status --json` prints for a site's folder, and what its `Result.summary` has."""
    owner = read_owner(site / "site.json")
    verdicts = read_verdicts(site)
    last = verdicts[-1] if verdicts else None
    review = read_review(site)
    sent = read_sent(site, review)
    drifts = review.drifts if review and review.is_of(verdicts) else []
    state = "finished" if owner.get("finished") else "interrupted"
    score = None
    if last:
        score = last.previous_score if last.held_back else last.new_score
    return {
        "site": owner.get("client"),
        "state": "running" if is_locked(site) else state,
        "version": last.in_use if last else _stored_version(site),
        "held_back": last.version if last and last.held_back else None,
        "verdict": last.model_dump(mode="json") if last else None,
        "score": last.score if last else None,
        "metrics": {"pooled": score},
        "drifts": [drift.model_dump() for drift in drifts],
        "messages": sum(sent.messages.values()),
        "up_bytes": sum(sent.bytes.values()),
        "privacy": _budget(site, (owner.get("settings") or {}).get("privacy")),
    }


def site_status_in_words(status: SiteStatus) -> list[str]:
    """The lines that `fedcl status` prints for a site's folder."""
    lines = [
        f"Site: {status['site']}",
        f"State: {status['state']}",
        f"Model in use: {status['version'] or 'none yet'}",
    ]
    if verdict := status["verdict"]:
        lines.append(f"Period {verdict['period']}: {verdict['sentence']}")
        newest = [drift for drift in status["drifts"] if drift["period"] == verdict["period"]]
        lines += [drift_in_words(Drift(**drift)) for drift in newest]
    lines.append(f"Sent: {size(status['up_bytes'])} in {count(status['messages'], 'message')}")
    if status["privacy"]:
        lines.append(f"Privacy: {budget_in_words(status['privacy'])}")
    return lines


def drift_in_words(drift: Drift) -> str:
    """A sentence that names a column's drift."""
    when = f"In {drift.period}, the" if drift.period else "The"
    return f"{when} column '{drift.column}' {drift.change}."


def budget_in_words(privacy: dict[str, Any]) -> str:
    """What a site has spent of its budget, and what is left."""
    spent = f"epsilon {privacy['epsilon']:.3g} is spent, at delta {privacy['delta']:g}"
    if privacy["budget"] is None:
        return f"{spent}. The scenario sets no limit."
    return f"{spent}. Of the budget of {privacy['budget']:g}, {privacy['left']:.2g} is left."


def _budget(site: Path, options: dict[str, Any] | None) -> dict[str, Any] | None:
    """The figures are those of the row that has had most releases."""
    if not options:
        return None
    from fedcl.privacy.spending import SiteSpending

    spending = SiteSpending(site)
    epsilon = spending.figures(options["delta"])["epsilon"]
    budget = options.get("epsilon")
    return {
        "epsilon": epsilon,
        "delta": options["delta"],
        "budget": budget,
        "left": None if budget is None else max(budget - epsilon, 0.0),
        "by_period": not any(account.pooled for account in spending.most),
    }


def _stored_version(site: Path) -> str | None:
    """The version of a model that the site got before it kept verdicts."""
    from safetensors import SafetensorError

    from fedcl.inference.saved import GLOBAL, read_version

    files = [*site.glob("clients/*.safetensors"), *site.glob(GLOBAL)]
    if not (files and (site / "data.json").is_file()):
        return None
    try:
        return read_version(files[0])
    except (OSError, SafetensorError) as error:
        raise InputError(f"{files[0]} is damaged: {error}") from None
