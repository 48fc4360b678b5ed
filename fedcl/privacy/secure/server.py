"""The server's side of one attempt at a round's sums. It passes messages on, and adds up."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple, Self

from fedcl.privacy.secure import primitives
from fedcl.privacy.secure.messages import (
    DECLINED,
    ENCRYPTED_SHARES,
    KEYS,
    MASKED,
    RANGES,
    SHARES,
    SURVIVORS,
    UNMASK,
    Message,
    PublicKeys,
    attempt_of,
    client_list,
    mask_context,
    survivors_statement,
)
from fedcl.privacy.secure.options import SecureAggregation
from fedcl.privacy.secure.primitives import KEY, SIGNATURE, Vector
from fedcl.privacy.secure.quantization import Form, Shifts, highest_levels

Take = Callable[[int, Message], None]
"""Takes in a client's answer. Raises ValueError, and keeps nothing of it, if it is malformed."""
Exchange = Callable[[Mapping[int, Message], Take], None]
"""Sends each client its message, and passes on the answers as they come. Some may never come."""
LONGEST_KEYS = 4096


class SumFailed(Exception):
    """The masks cannot be removed, so the server has learned nothing of the updates."""


class Greeting(NamedTuple):
    """A site's first message. The sites that agree in `topic` and `form` can make up a sum."""

    keys: PublicKeys
    topic: bytes
    form: Form

    @classmethod
    def read(cls, message: Message) -> Self:
        """Raises ValueError if the message is malformed."""
        keys = message.expect(KEYS).field("keys")
        if len(keys) > LONGEST_KEYS:
            raise ValueError("its keys are too long")
        form = Form.read(message.field("form"))
        return cls(PublicKeys.read(keys), message.field("topic", KEY), form)


class SecureSum:
    """Leads the clients of `greetings` through the protocol. `quorum` may ask for more of them to
    stay than the settings do."""

    def __init__(
        self,
        settings: SecureAggregation,
        greetings: Mapping[int, Greeting],
        exchange: Exchange,
        quorum: int = 1,
    ) -> None:
        self._cohort = {client: greetings[client].keys for client in sorted(greetings)}
        _, topic, self.form = next(iter(greetings.values()))
        self._attempt = attempt_of(topic, self._cohort)
        self._exchange = exchange
        self._threshold = settings.needed(len(greetings))
        self._quorum = max(quorum, self._threshold)
        self.clients = list(self._cohort)
        """The clients that are still in the sum. After `run`, those whose updates it holds."""
        self.declined: dict[int, str] = {}
        """By client, the reason for which it left the sum, if it gave one."""
        self.silent: set[int] = set()
        """The clients that failed to answer."""

    def run(self) -> tuple[Vector, Shifts]:
        """The sum of the quantised updates, and the shifts that they were quantised with."""
        self._require(len(self.clients), self._quorum)
        keys = Message.by_client(
            KEYS, {c: public_keys.to_bytes() for c, public_keys in self._cohort.items()}
        )
        shares: dict[int, dict[int, bytes]] = {}

        def keep_shares(client: int, answer: Message) -> None:
            encrypted = answer.expect(SHARES).clients(ENCRYPTED_SHARES)
            if encrypted.keys() != self._cohort.keys() - {client}:
                raise ValueError("it does not have shares for each other site")
            shares[client] = encrypted

        self.clients = self._ask(dict.fromkeys(self.clients, keys), keep_shares)
        self._require(len(self.clients), self._quorum)
        passed_on = {
            client: Message.by_client(SHARES, {c: shares[c][client] for c in self._peers(client)})
            for client in self.clients
        }
        ranges, self.clients = self._add_up(RANGES, passed_on, self.form.ranges_size)
        self._require(len(self.clients), self._quorum)
        levels = highest_levels(ranges)
        shifts = self.form.shifts(levels, len(self.clients))
        request = Message(RANGES, {"levels": levels, "clients": client_list(self.clients)})
        requests = dict.fromkeys(self.clients, request)
        total, _ = self._add_up(MASKED, requests, self.form.values_size(shifts), levels)
        return total, shifts

    def _add_up(
        self,
        part: str,
        requests: Mapping[int, Message],
        sizes: tuple[int, int],
        levels: bytes = b"",
    ) -> tuple[Vector, list[int]]:
        """Collect one sum's vectors and unmask it. Also returns who stayed to help with that."""
        size, wide = sizes
        # The sites name the size, so it takes no memory until a vector of that size has come.
        running = cache(lambda: Vector(size, wide))

        def add(client: int, answer: Message) -> None:
            vector = answer.expect(part).field("vector", size)
            running().add(vector)

        self.clients = self._ask(requests, add)
        self._require(len(self.clients), self._quorum)
        total = running()
        context = mask_context(self._attempt, part, requests, levels)
        signatures = self._collect_signatures(list(requests), context)
        secrets, helpers = self._rebuild_secrets(list(requests), signatures)
        arrived = {client: self._cohort[client].masks[part] for client in self.clients}
        for client, secret in secrets.items():
            if client in arrived:
                total.add_own_mask(secret, context, client, -1)
            else:  # These cancel the masks that the others added for it.
                total.add_pairwise_masks(secret, context, client, arrived)
        if total.narrow[-1] != len(arrived):
            raise SumFailed("the masks do not cancel, so a site has sent a wrong share or vector")
        return total, helpers

    def _collect_signatures(self, asked: list[int], context: bytes) -> dict[int, bytes]:
        """Tell the survivors who they are. Returns their signatures of that list, by client."""
        dropped = set(asked) - set(self.clients)
        lists = {"arrived": client_list(self.clients), "dropped": client_list(dropped)}
        statement = survivors_statement(context, self.clients)
        signatures: dict[int, bytes] = {}

        def keep(client: int, answer: Message) -> None:
            signature = answer.expect(SURVIVORS).field("signature", SIGNATURE)
            if not primitives.is_signed(self._cohort[client].verifying, statement, signature):
                raise ValueError("its signature is not of the list of survivors")
            signatures[client] = signature

        signers = self._ask(dict.fromkeys(self.clients, Message(SURVIVORS, lists)), keep)
        self._require(len(signers), self._threshold)
        return {client: signatures[client] for client in signers}

    def _rebuild_secrets(
        self, asked: list[int], signatures: dict[int, bytes]
    ) -> tuple[dict[int, bytes], list[int]]:
        """Each client's seed if its vector arrived, and else its key; and who helped."""
        request = Message.by_client(UNMASK, dict(list(signatures.items())[: self._threshold]))
        held: dict[int, bytes] = {}

        def keep(client: int, answer: Message) -> None:
            held[client] = answer.expect(UNMASK).field("shares", KEY * len(asked))

        helpers = self._ask(dict.fromkeys(signatures, request), keep)
        self._require(len(helpers), self._threshold)
        places = {list(self._cohort).index(c): held[c] for c in helpers[: self._threshold]}
        secrets = {
            client: primitives.combine(
                {p: held_shares[KEY * k : KEY * (k + 1)] for p, held_shares in places.items()}
            )
            for k, client in enumerate(asked)
        }
        return secrets, helpers

    def _ask(self, requests: Mapping[int, Message], take: Take) -> list[int]:
        """Returns the clients whose answers were taken."""
        taken = set()

        def take_or_note(client: int, answer: Message) -> None:
            if answer.part == DECLINED:
                self.declined[client] = answer.reason
            else:
                take(client, answer)
                taken.add(client)

        self._exchange(requests, take_or_note)
        self.silent |= requests.keys() - taken - self.declined.keys()
        return sorted(taken)

    def _peers(self, client: int) -> list[int]:
        return [peer for peer in self.clients if peer != client]

    def _require(self, have: int, needed: int) -> None:
        if have < needed:
            raise SumFailed(f"it needs {needed} clients, and has {have}")
