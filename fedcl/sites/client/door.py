"""The only way out of a site. A message is written to the audit log, and sent as written."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from flwr.app import Message

from fedcl.core.errors import InputError
from fedcl.core.journal import Journal
from fedcl.results.events import timestamp
from fedcl.results.folder import strict_json
from fedcl.results.site import AUDIT
from fedcl.sites.protocol import Packet, refusal

_QUOTABLE = "quotable"
_CAUSES = {
    "data": "its data cannot be used",
    "model": "its model fails",
    "tasks": "its tasks fail",
}
_UNSAID = "it cannot go on"

E = TypeVar("E", bound=Exception)


class Door:
    """Sends the replies of the site whose state folder is `folder`.

    A node of a Flower app may have no folder, and then keeps no audit log.
    """

    def __init__(self, folder: Path | None, private: bool) -> None:
        self._audit = Journal(folder / AUDIT) if folder else None
        self._private = private

    def send(self, packet: Packet, asked: Message, round: int | None = None) -> Message:
        """The reply to `asked`. If it cannot be logged, RunError is raised and nothing is sent."""
        if self._audit:
            line = {"time": timestamp(), "round": round} | disclosure(packet)
            self._audit.append(json.dumps(line))
        return Message(packet.records(), reply_to=asked)

    def refuse(self, error: Exception, asked: Message) -> Message:
        """The reply of a site that `error` has stopped."""
        return self.send(refusal(self._reason(error)), asked)

    def _reason(self, error: Exception) -> str:
        """Any error may quote a row, so its text stays here unless it is known not to."""
        if self._private:
            return f"{_UNSAID}. Its own log says why."
        if getattr(error, _QUOTABLE, False):
            return str(error)
        key = error.key if isinstance(error, InputError) else ""
        if isinstance(error, InputError) and key == "data.scale":  # It names only a column.
            return error.message
        section = key.partition(".")[0]
        cause = _CAUSES.get(section, _UNSAID)
        if section != "data" and error.__cause__:  # which the user's own code has raised
            cause += f" with {type(error.__cause__).__name__}"
        return f"{cause}. Its own log says why."


def quotable(error: E) -> E:
    """Mark an error whose text cannot depend on the site's rows, so that the server is told it."""
    setattr(error, _QUOTABLE, True)
    return error


def disclosure(packet: Packet) -> dict[str, Any]:
    """All that a packet tells its reader: its header in full, and each array's form and digest."""
    arrays = {
        f"{part}/{name}": {
            "shape": list(array.shape),
            "dtype": array.dtype,
            "bytes": len(array.data),
            "sha256": hashlib.sha256(array.data).hexdigest(),
        }
        for part, record in packet.parts.items()
        for name, array in record.items()
    }
    header = strict_json(packet.header.model_dump())
    return {"kind": packet.header.kind, "header": header, "arrays": arrays}
