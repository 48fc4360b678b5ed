"""What the coordinator asks of the place where clients run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, Protocol, TypedDict

from fedcl.client.messages import (
    EncodedPayload,
    EvalRequest,
    EvalResults,
    Job,
    ResourceRequest,
    ResourceUsage,
)
from fedcl.data import Indices
from fedcl.evaluation.evaluator import FinalModels
from fedcl.evaluation.population import PopulationRequest, PopulationScores
from fedcl.results.record import SitesRecord
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import PendingJob
from fedcl.server.state import CoordinatorState

Arrivals = dict[int, tuple[float | None, float | None]]
"""By client, when a request reached it and when its answer came back, where that is known."""


class RuntimeFacts(TypedDict):
    """How the clients run. All but `notes` and `wire` go into the summary's `environment`."""

    runtime: str
    notes: list[str]
    """Sentences for the user."""
    threads: NotRequired[int]
    cohort: NotRequired[int]
    cohort_asked: NotRequired[int | None]
    workers: NotRequired[int]
    worker_threads: NotRequired[int]
    worker_gpus: NotRequired[float]
    workers_replaced: NotRequired[int]
    wire: NotRequired[dict[str, int]]
    """The bytes that have crossed the link to real sites."""


class RoundAbandoned(Exception):
    """The round under way cannot be finished with the sites that are there. It is played again."""


class RoundInterrupted(KeyboardInterrupt):
    """The user wants to stop, and the round under way would take too long to finish."""


class JobQueue(Protocol):
    """Sends jobs to clients, collects their replies, and keeps the time."""

    now: float
    absent: set[int]
    """The clients that have stopped answering. They are sent nothing until they are back."""

    def send(self, in_flight: Sequence[PendingJob]) -> None:
        """Start these jobs. After a resume, it is also given those that were under way."""

    def wait(self, until: float) -> list[PendingJob]:
        """The jobs that end at the next instant at which any does, in client order.

        Each has a reply or is lost. If none ends by `until`, the time is then `until` and none is
        returned.
        """

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        """Stop waiting for these jobs, which are all that are under way."""

    def has_first_weights(self, client: int) -> bool:
        """Whether the client's untrained model is the server's, bit for bit."""

    def hurry(self) -> None:
        """The user wants to stop. Rather than wait for long, raise RoundInterrupted."""


class Sites(Protocol):
    """Clients that can leave at any moment, so that a round may have to be taken back."""

    @property
    def sizes(self) -> Indices:
        """The rows by client and position, as far as sites have told them by now."""

    def replan(self, resolved: ResolvedScenario) -> None:
        """Go on under this plan, which has all the clients and tasks of the last one."""

    def open_round(self, state: CoordinatorState) -> None:
        """Bring `state` up to date with who has come and gone, and remember the clients' states."""

    def close_round(self, state: CoordinatorState) -> None:
        """The round has been played."""

    def undo_round(self) -> None:
        """Drop every job, and return the clients to their states at `open_round`."""

    def play_again(self) -> None:
        """Raise RoundAbandoned, unless this round has been tried often enough."""

    def fresh_starts(self) -> Mapping[int, int]:
        """By client, how often its site has come back without its state."""

    def has_quorum(self) -> bool:
        """Whether enough clients are there to play the round that was opened."""

    def await_quorum(self) -> None:
        """Wait until there is a quorum."""

    def record(self) -> SitesRecord:
        """Who was absent and what has happened, for the summary's `sites`."""


class Runtime(Protocol):
    """The place where clients run. It holds their data and their states."""

    queue: JobQueue
    sites: Sites | None = None
    """None in a simulation, where every round can be finished."""

    def settle(self, job: Job, accepted: bool) -> None:
        """Keep the state that this job led to, or go back to the one before it."""

    def exchange(
        self, requests: Mapping[int, EncodedPayload], take: Callable[[int, EncodedPayload], None]
    ) -> Arrivals:
        """One step of a secure sum: send each client its request, and `take` each answer as it
        comes. `take` raises ValueError for a malformed one."""

    def evaluate(self, requests: Sequence[EvalRequest]) -> EvalResults:
        """Each request's scores from the client's accepted state, and any final counts."""

    def score_population(self, request: PopulationRequest) -> PopulationScores | None:
        """The global model's scores for many clients, or None if each must be asked by itself."""
        return None

    def measure(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        """What each client holds and has spent. None from one out of reach."""

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        """The final models of the clients that have trained, given how many tasks each began."""

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        """A tree for the checkpoint, and by name the files to keep beside it."""

    def restore(self, snapshot: dict[str, Any], files: Path) -> None:
        """Go back to a `snapshot`, whose files are in the folder `files`."""

    def facts(self) -> RuntimeFacts:
        """How the clients run."""


def how_it_runs(resolved: ResolvedScenario, runtime: Runtime) -> dict[str, Any]:
    """The device and the runtime's facts, which a checkpoint keeps and a resumed run compares."""
    return {"device": resolved.layout.device.type, **runtime.facts()}
