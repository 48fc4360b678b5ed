"""Who exchanges messages with whom, and what follows from that for bytes, time and codecs."""

from typing import TypeVar

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.network import Compression

P = TypeVar("P")


class Topology:
    """The usual star: each client downloads from a server, and uploads to it."""

    has_server = True
    upload_direction = "up"
    """The `direction` of an upload in `messages.csv`."""

    def downloaded(self, payload: dict[str, P]) -> dict[str, P]:
        """The parts of a job's payload that cross the network to the client."""
        return payload

    def reference(self, download: Tensors) -> Tensors | None:
        """The weights that an upload may be a difference from, because its recipient has them."""
        return download

    def check_codecs(self, strategy: str, compression: Compression) -> None:
        """Raise InputError for codecs that cannot work under the strategy of this name."""

    def check_deployable(self, strategy: str) -> None:
        """Raise InputError if real sites cannot exchange messages in this way."""


class PeerToPeer(Topology):
    """Clients send to their neighbours. The simulated server is only their mailboxes."""

    has_server = False
    upload_direction = "peer"

    def downloaded(self, payload: dict[str, P]) -> dict[str, P]:
        return {}  # What a client starts from was counted when its neighbours sent it.

    def reference(self, download: Tensors) -> Tensors | None:
        return None

    def check_codecs(self, strategy: str, compression: Compression) -> None:
        if compression.channel("up").bits:
            raise InputError(
                f"under '{strategy}' neighbours hold no common model to send differences from. "
                "Use compression.up: float16 or int8.",
                "compression.bits",
            )
        if not compression.channel("down").exact:
            raise InputError(f"'{strategy}' has no server to download from", "compression.down")
        if compression.channel("up").sparsifies or compression.channel("up").follows:
            raise InputError(
                f"under '{strategy}' a neighbour does not hold the weights that such an update "
                "would be a difference from. Use float16 or int8.",
                "compression.up",
            )

    def check_deployable(self, strategy: str) -> None:
        raise InputError(
            f"'{strategy}' has no server, and sites cannot reach each other. It can only be "
            "simulated.",
            "strategy",
        )
