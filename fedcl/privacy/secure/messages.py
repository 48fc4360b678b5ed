"""The messages of a secure sum. Each is one part of a payload, which the ledger counts by name.

| part        | from the server                          | the site's answer                    |
|-------------|------------------------------------------|--------------------------------------|
|             | a training job                           | `keys`: its public keys, signed      |
| `keys`      | every site's keys                        | `shares`: encrypted for each peer    |
| `shares`    | the shares that are meant for the site   | `ranges`: its tensors' sizes, masked |
| `survivors` | whose ranges arrived, and whose did not  | `survivors`: its signature of that   |
| `unmask`    | enough sites' signatures                 | `unmask`: one share for each site    |
| `ranges`    | each tensor's range, and who is left     | `masked`: its update, masked         |
| `survivors` | whose updates arrived, and whose did not | `survivors`: its signature of that   |
| `unmask`    | enough sites' signatures                 | `unmask`: one share for each site    |

In place of any answer a site may send `declined`, with its reason. It is then out of the sum.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch

from fedcl.network import Encoded
from fedcl.privacy.secure.primitives import KEY, TAG, digest

KEYS = "keys"
SHARES = "shares"
RANGES = "ranges"
MASKED = "masked"
UNMASK = "unmask"
SURVIVORS = "survivors"
DECLINED = "declined"
SUMS = (RANGES, MASKED)
"""The two sums of a round, by the part in which their vectors travel."""
ENCRYPTED_SHARES = 2 * KEY * len(SUMS) + TAG
"""The bytes of what one site encrypts for another: shares of a seed and of a key for each sum."""
LONGEST_REASON = 300


class Message(NamedTuple):
    """One message of the protocol, as named strings of bytes."""

    part: str
    fields: Mapping[str, bytes]

    @classmethod
    def by_client(cls, part: str, fields: Mapping[int, bytes]) -> Self:
        """A message with a field for each of some clients."""
        return cls(part, {str(client): data for client, data in fields.items()})

    @classmethod
    def declining(cls, reason: object) -> Self:
        """A site's answer that takes it out of the sum."""
        return cls(DECLINED, {"reason": str(reason).encode()[:LONGEST_REASON]})

    @classmethod
    def read(cls, payload: Mapping[str, Encoded]) -> Self:
        """The message in a payload. Raises ValueError if it holds something else."""
        if len(payload) != 1:
            raise ValueError("it is not a message of a secure sum")
        [(part, encoded)] = payload.items()
        fields = {}
        for name, entry in encoded.entries.items():
            if not isinstance(entry, torch.Tensor) or entry.dtype != torch.uint8:
                raise ValueError(f"its {part!r:.20} does not consist of bytes")
            fields[name] = entry.numpy(force=True).tobytes()
        return cls(part, fields)

    def payload(self) -> dict[str, Encoded]:
        """The message as it travels."""
        arrays = {name: np.frombuffer(data, np.uint8).copy() for name, data in self.fields.items()}
        return {self.part: Encoded({name: torch.from_numpy(a) for name, a in arrays.items()})}

    def expect(self, part: str) -> Self:
        """This message, which must be that part. Raises ValueError if it is another."""
        if self.part != part:
            raise ValueError(f"{self.part!r:.20} came where '{part}' was due")
        return self

    def field(self, name: str, size: int | None = None) -> bytes:
        """A field, which must be there, and of this size if one is given."""
        if name not in self.fields or size not in (None, len(self.fields[name])):
            raise ValueError(f"the '{name}' of '{self.part}' is missing or of the wrong length")
        return self.fields[name]

    def clients(self, size: int | None = None) -> dict[int, bytes]:
        """The fields of a message that was made `by_client`, in client order."""
        return dict(sorted((int(name), self.field(name, size)) for name in self.fields))

    def client_list(self, name: str) -> list[int]:
        """A field that `client_list` wrote, in order and without repeats."""
        return sorted(set(np.frombuffer(self.field(name), "<u4").tolist()))

    @property
    def reason(self) -> str:
        """Why a site has declined, as text that is safe to show."""
        text = self.field("reason")[:LONGEST_REASON].decode(errors="replace")
        return "".join(filter(str.isprintable, text))


def client_list(clients: Iterable[int]) -> bytes:
    """Clients' numbers as a field."""
    return np.array(sorted(clients), "<u4").tobytes()


class PublicKeys(NamedTuple):
    """The keys that a site has made for one attempt at a round's sums."""

    channel: bytes
    """The key under which peers encrypt their shares for it."""
    verifying: bytes
    """The key with which peers check its signatures of the lists of survivors."""
    masks: dict[str, bytes]
    """By sum, the key behind its pairwise masks."""
    proof: bytes
    """Its certificate, and its signature of the `statement`."""

    @classmethod
    def read(cls, data: bytes) -> Self:
        """The keys that `to_bytes` wrote. Raises ValueError if they are cut short."""
        end = KEY * (2 + len(SUMS))
        if len(data) < end:
            raise ValueError("a site's keys are cut short")
        channel, verifying, *masks = (data[start : start + KEY] for start in range(0, end, KEY))
        return cls(channel, verifying, dict(zip(SUMS, masks, strict=True)), data[end:])

    @property
    def all_keys(self) -> list[bytes]:
        """The keys, in the order in which they travel."""
        return [self.channel, self.verifying, *self.masks.values()]

    def to_bytes(self) -> bytes:
        """The keys as a field."""
        return b"".join([*self.all_keys, self.proof])

    def statement(self, topic: bytes, client: int) -> bytes:
        """What the site signs: that these are its keys for a sum about this topic."""
        return digest("fedcl secure aggregation", topic, client, *self.all_keys)


def attempt_of(topic: bytes, cohort: Mapping[int, PublicKeys]) -> bytes:
    """The name of an attempt. All its keys are derived with it, so sites that were told of
    different cohorts cannot read each other's shares."""
    return digest(*(cohort[client].statement(topic, client) for client in sorted(cohort)))


def mask_context(attempt: bytes, part: str, clients: Iterable[int], levels: bytes = b"") -> bytes:
    """What a sum's masks are derived with. They do not cancel among sites that were told of other
    clients or ranges, so a server cannot scale one site's update up and the others' away."""
    return digest(attempt, part, client_list(clients), levels)


def survivors_statement(context: bytes, arrived: Iterable[int]) -> bytes:
    """What a site signs: that of the clients of this `mask_context`, these sent their vectors."""
    return digest("fedcl survivors", context, client_list(arrived))
