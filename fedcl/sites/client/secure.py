"""Secure aggregation at a real site: signed keys, and a record of what it has unmasked."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedcl.client.messages import EncodedPayload
from fedcl.client.secure import SecureClients
from fedcl.core.errors import InputError, RunError
from fedcl.core.journal import Journal
from fedcl.network.records import to_record
from fedcl.privacy.secure.messages import DECLINED, MASKED, Message
from fedcl.privacy.secure.site import PROOF, Identity, Release
from fedcl.results.events import timestamp
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.protocol import Header, Packet, SumReply, TrainReply, TrainRequest
from fedcl.sites.transport.credentials import (
    CLIENT,
    KEY,
    Credentials,
    holder,
    key_digest,
    read_file,
)

PEERS = "peers.txt"
UNMASKED = "unmasked.jsonl"
_ECDSA = ec.ECDSA(hashes.SHA256())


class SecureSite:
    """Holds back a site's uploads, and answers the server's requests for their sums."""

    def __init__(self, identity: Identity, folder: Path, note: Callable[[str], None]) -> None:
        self._identity = identity
        self._record = UnmaskRecord(folder)
        self._note = note
        self._sums: SecureClients | None = None

    def seal(
        self,
        resolved: ResolvedScenario,
        run: str,
        client: int,
        asked: Packet,
        answer: Packet,
        *,
        recorded_as: Sequence[str] = (),
    ) -> Packet:
        """What the site sends in place of its `answer` to a job. A new attempt begins with it.

        `recorded_as` has the names that the run may have in the site's record, today's first.
        """
        device = resolved.layout.device
        job = replace(asked.expect(TrainRequest).job, client=client, payload=asked.payload(device))
        reply = replace(answer.expect(TrainReply).reply, payload=answer.payload(device))

        def approve(release: Release) -> None:
            self._record.approve(release, [sums.topic_in(name, client) for name in recorded_as])

        sums = self._sums = SecureClients(resolved, run, self._identity, approve)
        # Only a simulated clock needs to know how many examples were trained on.
        sealed = replace(self._sums.seal(job, reply), trained=0)
        return self._packet(TrainReply(reply=sealed), sealed.payload)

    def answer(self, client: int, asked: Packet) -> Packet:
        """The answer to a step of a sum. It is empty if the site has restarted since the job."""
        try:
            request = asked.payload(torch.device("cpu"))
            return self._packet(
                SumReply(), self._sums.answer(client, request) if self._sums else {}
            )
        except ValueError as error:
            raise RunError(f"the server cannot be understood: {error}") from None

    def _packet(self, header: Header, payload: EncodedPayload) -> Packet:
        if DECLINED in payload:
            self._note(f"This site stays out of the secure sum: {Message.read(payload).reason}.")
        return Packet(header, {name: to_record(part) for name, part in payload.items()})


class CertifiedIdentity(Identity):
    """Signs with the key of a site's certificate, and accepts the peers that its authority has
    certified. If the site's folder of certificates has a `peers.txt`, their keys must be in it.

    `name_of` gives a client's name by its number.
    """

    def __init__(self, credentials: Credentials, name_of: Callable[[int], str | None]) -> None:
        key = serialization.load_pem_private_key(credentials.key, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InputError(
                f"secure aggregation needs a key of `fedcl certs` in {credentials.folder / KEY}"
            )
        self._key = key
        self._name_of = name_of
        self._pinned = _read_peers(credentials.folder / PEERS)
        self._authority = x509.load_pem_x509_certificate(credentials.authority)
        certificate = x509.load_pem_x509_certificate(credentials.certificate)
        self._certificate = certificate.public_bytes(serialization.Encoding.DER)

    def prove(self, statement: bytes) -> bytes:
        parts = self._certificate, self._key.sign(statement, _ECDSA)
        return b"".join(len(part).to_bytes(2, "big") + part for part in parts).ljust(PROOF, b"\0")

    def check(self, client: int, statement: bytes, proof: bytes) -> None:
        name = self._name_of(client)
        (data, rest) = _cut(proof)
        try:
            certificate = x509.load_der_x509_certificate(data)
            certificate.verify_directly_issued_by(self._authority)
            key = certificate.public_key()
            if holder(certificate) != (CLIENT, name) or not isinstance(
                key, ec.EllipticCurvePublicKey
            ):
                raise InvalidSignature
            key.verify(_cut(rest)[0], statement, _ECDSA)
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            raise ValueError(
                f"client {name} has not signed these keys for this round and this model"
            ) from None
        if self._pinned is not None and self._pinned.get(str(name)) != key_digest(key):
            raise ValueError(f"the key of client {name} is not in its {PEERS}")


def _cut(data: bytes) -> tuple[bytes, bytes]:
    """The first of some strings that each follow their length, and the rest."""
    end = 2 + int.from_bytes(data[:2], "big")
    return data[2:end], data[end:]


def _read_peers(path: Path) -> dict[str, str] | None:
    """By client name, the digest of its key. None if the site has pinned no keys."""
    if not os.path.lexists(path):
        return None
    pinned = {}
    for number, line in enumerate(read_file(path).decode(errors="replace").splitlines(), 1):
        digest, _, name = line.strip().partition(" ")
        if not digest:
            continue
        if len(digest) != 32 or digest.strip("0123456789abcdef") or not name:
            raise InputError(
                f"{path}, line {number}: write a key's digest as `fedcl certs --request` prints "
                "it, in 32 hexadecimal digits, and then the name of its client"
            )
        pinned[name.strip()] = digest
    return pinned


class UnmaskRecord:
    """The sums that a site has helped to unmask, in its state folder.

    A round that is played again gives the same updates. Two sums of them over different sites
    would differ by the updates of those that were only in one, so the site refuses the second.
    """

    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder / UNMASKED)

    def approve(self, release: Release, topics: Sequence[bytes] = ()) -> None:
        """Write a sum down durably. Raises ValueError if the site must not help with it.

        The sum's topic changes with each key that a release adds to scenarios. So it is recorded
        under the first of `topics`, and looked up under all of them.
        """
        attempt = f"{release.attempt.hex()}/{release.part}"
        clients = list(release.clients)
        topic, *former_topics = topics or [release.topic]
        update: list[str] = []
        marks: list[str] = []
        if release.part == MASKED:
            update = [mark.hex() for mark in (topic, release.contribution.fingerprint()) if mark]
            marks = update + [mark.hex() for mark in former_topics]
        if attempt in self._known:
            raise ValueError("it has answered this attempt's request to unmask already")
        if any(self._known.get(mark, clients) != clients for mark in marks):
            raise ValueError(
                "its update is in an earlier sum over other sites, and the difference of the two "
                "would give those away"
            )
        entry = {"time": timestamp(), "attempt": attempt, "update": update, "clients": clients}
        self._journal.append(json.dumps(entry))
        self._known.update(dict.fromkeys([attempt, *update], clients))

    @cached_property
    def _known(self) -> dict[str, list[int]]:
        """The clients of each sum, by its attempt and by each digest of the site's update."""
        try:
            entries = [json.loads(line) for line in self._journal.lines()]
            return {key: e["clients"] for e in entries for key in (e["attempt"], *e["update"])}
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(f"{self._journal.path} cannot be read: {error}") from None
