"""Where clients' states wait between rounds."""

from typing import Any

from fedcl.client.messages import Job
from fedcl.client.participant import ClientState

_NEW = ClientState()


class ClientStore:
    """A client takes no room until an update of its is accepted."""

    def __init__(self) -> None:
        self._accepted: dict[int, ClientState] = {}
        self._pending: dict[int, ClientState] = {}

    def get(self, client: int) -> ClientState:
        return self._accepted.get(client, _NEW)

    def clients(self) -> list[int]:
        return sorted(self._accepted)

    def propose(self, job: Job, state: ClientState) -> None:
        self._pending[job.serial] = state

    def settle(self, job: Job, accepted: bool) -> None:
        state = self._pending.pop(job.serial, None)
        if accepted and state is not None:
            self._accepted[job.client] = state

    def snapshot(self) -> Any:
        return {"accepted": self._accepted, "pending": self._pending}

    def restore(self, snapshot: Any) -> None:
        self._accepted, self._pending = snapshot["accepted"], snapshot["pending"]
