"""What the coordinator asks of the place where clients run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from fedcl.client.messages import EvalRequest, EvalResults, Job, ResourceRequest, ResourceUsage
from fedcl.evaluation.evaluator import FinalModels
from fedcl.server.jobs import PendingJob


class JobQueue(Protocol):
    """Carries jobs out and replies back, and keeps the time."""

    now: float
    absent: set[int]
    """The clients that have stopped answering. They are sent nothing until they are back."""

    def send(self, in_flight: Sequence[PendingJob]) -> None:
        """Start these flights; after a resume, also those that were under way."""

    def wait(self, until: float) -> list[PendingJob]:
        """The flights that end at the next instant at which any does, in client order, each with
        a reply or lost. If none ends by `until`, the time is then `until` and there are none."""

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        """Stop waiting for these, which are all that are under way."""

    def hurry(self) -> None:
        """The user wants to stop. Rather than wait for long, raise KeyboardInterrupt."""


class Runtime(Protocol):
    """Holds the clients' data and state."""

    queue: JobQueue

    def settle(self, job: Job, accepted: bool) -> None:
        """Keep the state that this job led to, or go back to the one before it."""

    def evaluate(self, requests: Sequence[EvalRequest]) -> EvalResults:
        """Each exam's scores, from the client's accepted state, and the tallies asked for."""

    def measure(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        """What each client holds and has spent. None from one out of reach."""

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        """The final models of the clients that have trained, given how many tasks each began."""

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        """A tree for the checkpoint, and by name the files to keep beside it."""

    def restore(self, snapshot: dict[str, Any], files: Path) -> None: ...

    def facts(self) -> dict[str, Any]:
        """How the clients run, for the summary's `environment`. `notes` are for the user."""
