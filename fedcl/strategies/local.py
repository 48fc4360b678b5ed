"""No federation: the baseline that shows what the others gain."""

from collections.abc import Sequence
from typing import ClassVar

from fedcl.methods import Client, Server, Update, Visit
from fedcl.network import Payload
from fedcl.strategies.base import Strategy


class Local(Strategy):
    """Each client learns alone, from the same first weights. Nothing is sent."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)
    personal: ClassVar[bool] = True
    reveals: ClassVar[str] = ""
    uploads: ClassVar[tuple[str, ...]] = ()

    def send(self, server: Server, visit: Visit) -> Payload:
        return {}

    def reply(self, client: Client) -> tuple[Client, Payload]:
        return client, {}

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        return server
