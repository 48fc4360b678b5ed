"""A site's side of one attempt at a round's sums. It trusts its own settings, not the server's."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from fedcl.privacy.secure import primitives
from fedcl.privacy.secure.messages import (
    ENCRYPTED_SHARES,
    KEYS,
    MASKED,
    RANGES,
    SHARES,
    SUMS,
    SURVIVORS,
    UNMASK,
    Message,
    PublicKeys,
    attempt_of,
    mask_context,
    survivors_statement,
)
from fedcl.privacy.secure.options import MOST_CLIENTS, SecureAggregation
from fedcl.privacy.secure.primitives import KEY, SIGNATURE, Vector, new_secret, public_key
from fedcl.privacy.secure.quantization import Contribution

PROOF = 768
"""The bytes of a certificate with a signature. Shorter ones are padded, so that a simulation's
ledger is that of real sites."""


class Identity:
    """Vouches for a site's keys, and checks its peers'. This one, for simulations, does neither."""

    def prove(self, statement: bytes) -> bytes:
        """The evidence that this site has made a statement."""
        return bytes(PROOF)

    def check(self, client: int, statement: bytes, proof: bytes) -> None:
        """Raise ValueError unless that client has made the statement."""


class Release(NamedTuple):
    """A sum that a site is about to help unmask."""

    attempt: bytes
    part: str
    clients: Sequence[int]
    topic: bytes
    contribution: Contribution


class Participant:
    """Answers the server's messages in their order, and each only once.

    `topic` is a digest of all that the sites of one sum must have in common. `approve` is called
    before any share is handed over, and raises ValueError to withhold it. The secrets are never
    stored, so a site that restarts has dropped out.
    """

    def __init__(
        self,
        settings: SecureAggregation,
        client: int,
        topic: bytes,
        contribution: Contribution,
        identity: Identity,
        *,
        approve: Callable[[Release], None] = lambda release: None,
    ) -> None:
        self._settings = settings
        self._client = client
        self._topic = topic
        self._contribution = contribution
        self._identity = identity
        self._approve = approve
        self._channel = new_secret()
        self._signing = new_secret()
        self._seeds = {part: new_secret() for part in SUMS}
        self._mask_keys = {part: new_secret() for part in SUMS}
        masks = {part: public_key(secret) for part, secret in self._mask_keys.items()}
        keys = PublicKeys(
            channel=public_key(self._channel),
            verifying=primitives.verifying_key(self._signing),
            masks=masks,
            proof=b"",
        )
        self._keys = keys._replace(proof=identity.prove(keys.statement(topic, client)))
        self._held: dict[int, bytes] = {}
        """By client, this site's shares of that client's secrets."""
        self._steps = self._take_part()
        self.greeting = next(self._steps)
        """The site's first message, which goes with its reply to the training job."""

    def answer(self, request: Message) -> Message:
        """The answer to the next message. After one that it declines, it declines all."""
        try:
            return self._steps.send(request)
        except StopIteration:
            return Message.declining("it has given its last answer in this attempt")
        except ValueError as error:
            return Message.declining(error)

    def _take_part(self) -> Generator[Message, Message, None]:
        contribution = self._contribution
        greeting = {
            "keys": self._keys.to_bytes(),
            "topic": self._topic,
            "form": contribution.form.to_bytes(),
        }
        request = yield Message(KEYS, greeting)
        self._meet(request.expect(KEYS))
        request = yield self._share()
        clients = self._keep_shares(request.expect(SHARES))
        request = yield from self._add(RANGES, contribution.ranges(), clients)
        clients = request.expect(RANGES).client_list("clients")
        levels = request.field("levels")
        self._check_clients(clients)
        yield from self._add(MASKED, contribution.quantize(levels, len(clients)), clients, levels)

    def _add(
        self, part: str, vector: Vector, clients: list[int], levels: bytes = b""
    ) -> Generator[Message, Message, Message]:
        """Take part in one sum. Returns the request that follows it."""
        context = mask_context(self._attempt, part, clients, levels)
        self._mask(part, vector, clients, context)
        request = yield Message(part, {"vector": bytes(vector.data)})
        del vector  # A simulation would hold every client's at once.
        arrived = self._read_survivors(request.expect(SURVIVORS), clients)
        statement = survivors_statement(context, arrived)
        request = yield Message(SURVIVORS, {"signature": primitives.sign(self._signing, statement)})
        self._check_signatures(request.expect(UNMASK), statement, arrived)
        self._approve(Release(self._attempt, part, arrived, self._topic, self._contribution))
        return (yield self._unmask(part, clients, arrived))

    def _meet(self, request: Message) -> None:
        """Check the cohort's keys, and settle the threshold."""
        cohort = {client: PublicKeys.read(data) for client, data in request.clients().items()}
        if cohort.get(self._client) != self._keys:
            raise ValueError("the server passed on other keys than its own")
        if not self._settings.smallest <= len(cohort) <= MOST_CLIENTS:
            raise ValueError(f"its settings allow no sum over {len(cohort)} sites")
        public = [key for keys in cohort.values() for key in keys.all_keys]
        if len(set(public)) < len(public):
            raise ValueError("two sites have the same key")
        for client, keys in cohort.items():
            if client != self._client:
                self._identity.check(client, keys.statement(self._topic, client), keys.proof)
        self._cohort = cohort
        self._attempt = attempt_of(self._topic, cohort)
        self._needed = self._settings.needed(len(cohort))
        self._common = {
            c: primitives.agree(self._channel, peer_keys.channel) for c, peer_keys in cohort.items()
        }

    def _share(self) -> Message:
        secrets = [by_part[part] for part in SUMS for by_part in (self._seeds, self._mask_keys)]
        split = [primitives.split(secret, self._needed, len(self._cohort)) for secret in secrets]
        shares = dict(zip(self._cohort, map(b"".join, zip(*split, strict=True)), strict=True))
        self._held[self._client] = shares.pop(self._client)
        encrypted = {
            peer: primitives.encrypt(self._share_key(peer, self._client), share)
            for peer, share in shares.items()
        }
        return Message.by_client(SHARES, encrypted)

    def _keep_shares(self, request: Message) -> list[int]:
        """Returns the clients that have shared their secrets."""
        for peer, encrypted in request.clients(ENCRYPTED_SHARES).items():
            if peer not in self._cohort:
                raise ValueError("it was sent shares from outside the cohort")
            self._held[peer] = primitives.decrypt(self._share_key(peer, peer), encrypted)
        self._check_clients(clients := sorted(self._held))
        return clients

    def _share_key(self, peer: int, sender: int) -> bytes:
        return primitives.derive(self._common[peer], SHARES, self._attempt, sender)

    def _mask(self, part: str, vector: Vector, clients: list[int], context: bytes) -> None:
        peers = {c: self._cohort[c].masks[part] for c in clients if c != self._client}
        vector.add_own_mask(self._seeds[part], context, self._client)
        vector.add_pairwise_masks(self._mask_keys[part], context, self._client, peers)

    def _read_survivors(self, request: Message, clients: list[int]) -> list[int]:
        """The clients whose vectors have arrived, as the server tells this site."""
        arrived = request.client_list("arrived")
        dropped = request.client_list("dropped")
        if set(arrived) & set(dropped):
            raise ValueError("the server asked for both secrets of one site")
        if sorted(arrived + dropped) != clients:
            raise ValueError("the server asked about other sites than those of the sum")
        self._check_clients(arrived)
        return arrived

    def _check_signatures(self, request: Message, statement: bytes, arrived: list[int]) -> None:
        """Raise ValueError unless so many survivors were told the same as this site that no other
        list can be unmasked. One that is said to have dropped out cannot vouch for the list."""
        signers = sum(
            primitives.is_signed(self._cohort[client].verifying, statement, signature)
            for client, signature in request.clients(SIGNATURE).items()
            if client in arrived
        )
        if signers < self._needed:
            raise ValueError(
                f"only {signers} sites have signed the list of survivors that it was told, and it "
                f"needs {self._needed}"
            )

    def _unmask(self, part: str, clients: list[int], arrived: list[int]) -> Message:
        """A share of the seed of each client whose vector arrived, and of the key of each other."""
        starts = {c: KEY * (2 * SUMS.index(part) + (c not in arrived)) for c in clients}
        shares = (self._held[client][start : start + KEY] for client, start in starts.items())
        return Message(UNMASK, {"shares": b"".join(shares)})

    def _check_clients(self, clients: list[int]) -> None:
        if self._client not in clients or not self._held.keys() >= set(clients):
            raise ValueError("the server named other sites than those of the sum")
        if len(clients) < self._needed:
            raise ValueError(f"only {len(clients)} sites are left, and it needs {self._needed}")
