"""A job, from when it is sent until the server knows what became of it."""

from dataclasses import dataclass
from typing import Literal

from fedcl.client.messages import Job, Reply
from fedcl.core.tensors import Tensors

JobOutcome = Literal[
    "merged", "empty", "rejected", "stale", "late", "dropped", "abandoned", "unfinished"
]


@dataclass(eq=False)
class PendingJob:
    """A job that has been sent, with its times and, once there is one, its reply."""

    job: Job
    version: int
    """The version of the global model that this job started from."""
    download: Tensors
    """The weights that it carries, as the client decodes them."""
    copies: int
    """How many recipients the upload has."""
    sent_s: float
    reached_s: float | None = None
    """When the download arrived."""
    left_s: float | None = None
    """When the upload was sent."""
    due_s: float = 0.0
    """When the upload arrives. Until it has a reply, the earliest that this can be."""
    reply: Reply | None = None
    lost: bool = False
    fault: str | None = None
    """Why its update must not be merged, where the queue has found that out."""

    @property
    def client(self) -> int:
        """The client that the job was sent to."""
        return self.job.client
