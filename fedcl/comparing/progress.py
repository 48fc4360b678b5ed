"""A comparison's progress in words, for the command and for Python."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fedcl.core.formatting import count

if TYPE_CHECKING:
    from fedcl.comparing.planning import PlannedRun

Say = Callable[[str], None]


class ComparisonLog:
    """A `ComparisonWatcher` that gives a line for each run that ends, and each refusal once."""

    def __init__(self, *, tell: Say, note: Say, refuse: Say) -> None:
        self._tell = tell
        self._note = note
        self._refuse = refuse
        self._ended = 0
        self._total = 0
        self._refusals: set[tuple[str, str]] = set()

    def begin(self, to_run: int, finished: int) -> None:
        """Say how many runs there are."""
        self._total = to_run
        self._tell(f"{count(to_run, 'run')} to do, {finished:,} finished already")

    def ended(self, run: "PlannedRun", error: str | None) -> None:
        """Say which run has ended, and how."""
        self._ended += 1
        outcome = "finished" if error is None else f"failed: {error}"
        self._tell(f"{self._ended}/{self._total}  {run.label}, seed {run.seed} {outcome}")

    def note(self, text: str) -> None:
        """Pass a note on."""
        self._note(text)

    def refused(self, run: "PlannedRun", reason: str) -> None:
        """Give the reason, unless another seed has had it."""
        if (run.label, reason) not in self._refusals:
            self._refusals.add((run.label, reason))
            self._refuse(f"{run.label}: {reason}")
