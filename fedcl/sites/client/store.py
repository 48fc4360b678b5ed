"""Where a site keeps what it must remember between messages."""

from collections.abc import Collection
from typing import Any, Protocol

from fedcl.client.state import ClientState
from fedcl.data.own.disclosures import Disclosures
from fedcl.scenario.resolved import ResolvedScenario


class SiteStore(Protocol):
    """A folder (`StateFolder`), or in a Flower app the node's `Context.state`.

    Each state is named by the serial number of the job that led to it.
    """

    run: str | None
    agreement: dict[str, Any] | None
    """From the last `JoinRequest`. It is stored because Flower starts a process per message."""

    def enter(self, run: str, agreement: dict[str, Any] | None) -> None:
        """Tie the store to the server's run."""

    def serials(self) -> list[int]:
        """The states that it holds, in order."""

    def load(self, serial: int | None, resolved: ResolvedScenario) -> ClientState:
        """The state that the job `serial` led to, or a new client's state for None."""

    def save(
        self,
        serial: int,
        state: ClientState,
        resolved: ResolvedScenario,
        keep: Collection[int | None],
    ) -> None:
        """Store a state, and delete all others except those in `keep`."""

    def read_disclosures(self) -> Disclosures:
        """What the site has said of its rows so far."""

    def write_disclosures(self, told: Disclosures) -> None:
        """Store that record, before the figures in it are sent."""
