"""What a node keeps in `Context.state`, since Flower may start a process for each message."""

import json
import secrets
from collections.abc import Collection
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedcl.client.state import STORED, ClientState
from fedcl.core import archive
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.data.own.disclosures import Disclosures
from fedcl.network.records import to_tensors
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.client.door import quotable
from fedcl.sites.client.store import SiteStore

_RUN = "fedcl-run"
_STATES = "fedcl-states"
_DISCLOSED = "fedcl-disclosed"
_GREETING = "fedcl-greeting"
_INITIAL = "fedcl-initial"
_LOST = "this node has lost its state, or the server has not greeted it yet"


def remember_greeting(records: RecordDict, initial: ArrayRecord) -> None:
    """Keep the initial weights that come with a server's request to describe the rows."""
    records[_INITIAL] = initial
    records[_GREETING] = ConfigRecord({"id": secrets.token_hex(8)})


def last_greeting(records: RecordDict) -> str | None:
    """An id that changes with each such request, so that every process loads the rows anew."""
    return str(records[_GREETING]["id"]) if _GREETING in records else None


def initial_weights(records: RecordDict) -> Tensors:
    """The `state_dict` that the run began with."""
    if _INITIAL not in records:
        raise quotable(RunError(_LOST))
    return to_tensors(records.array_records[_INITIAL])


class ContextStore(SiteStore):
    """The store of a node that has no state folder. A SuperNode loses it when it restarts."""

    def __init__(self) -> None:
        self.run: str | None = None
        self.agreement: dict[str, Any] | None = None
        self._records = RecordDict()

    def attach(self, records: RecordDict) -> None:
        """Use the `Context.state` of the present message."""
        self._records = records
        owner = json.loads(str(records[_RUN]["json"])) if _RUN in records else {}
        self.run = owner.get("run")
        self.agreement = owner.get("agreement")

    def enter(self, run: str, agreement: dict[str, Any] | None) -> None:
        """Join a run. Another run's states are dropped."""
        if run != self.run:
            self._records[_STATES] = ConfigRecord()
            self._records.pop(_DISCLOSED, None)
        self.run = run
        self.agreement = agreement
        owner = json.dumps({"run": run, "agreement": agreement})
        self._records[_RUN] = ConfigRecord({"json": owner})

    def serials(self) -> list[int]:
        return sorted(map(int, self._records.get(_STATES, ())))

    def load(self, serial: int | None, resolved: ResolvedScenario) -> ClientState:
        if serial is None:
            return ClientState()
        stored = self._records.config_records[_STATES].get(str(serial))
        if not isinstance(stored, bytes):
            raise quotable(RunError(_LOST))
        state: ClientState = archive.from_bytes(stored, STORED, resolved.layout.device)
        return state

    def save(
        self,
        serial: int,
        state: ClientState,
        resolved: ResolvedScenario,
        keep: Collection[int | None],
    ) -> None:
        states = self._records.config_records[_STATES]
        kept = {name: stored for name, stored in states.items() if int(name) in keep}
        self._records[_STATES] = ConfigRecord(kept | {str(serial): archive.to_bytes(state, STORED)})

    def read_disclosures(self) -> Disclosures:
        if _DISCLOSED not in self._records:
            return Disclosures()
        return Disclosures.model_validate_json(str(self._records[_DISCLOSED]["json"]))

    def write_disclosures(self, told: Disclosures) -> None:
        self._records[_DISCLOSED] = ConfigRecord({"json": told.model_dump_json()})
