"""What a server and a site say to each other: validated JSON, and parts in the wire format."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fedcl.client.messages import (
    ConfusionCounts,
    Count,
    EncodedPayload,
    EvalRequest,
    Job,
    Reply,
    ResourceRequest,
    ResourceUsage,
    TaskScore,
)
from fedcl.core.errors import InputError, RunError
from fedcl.core.tensors import Tensors, map_tensors
from fedcl.data import Catalog
from fedcl.network import WEIGHTS, Encoded, pack, unpack
from fedcl.scenario.schema import LONGEST_CURVE

PROTOCOL = 2
"""Every letter carries it beside its JSON, where any release can read it. Headers admit no unknown
field, so it rises with each change to them."""
LONGEST_REASON = 2000

Name = Annotated[str, Field(min_length=1, max_length=100)]
Reason = Annotated[str, Field(max_length=LONGEST_REASON)]


class ProtocolError(ValueError):
    def __init__(self, theirs: object) -> None:
        super().__init__(
            f"it speaks protocol {theirs!r:.20}, and this fedcl speaks {PROTOCOL}. Install the "
            "same release of fedcl on both"
        )


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class JoinRequest(_Strict):
    kind: Literal["join"] = "join"
    run: Name
    wants: Literal["hello", "summary"] = "hello"
    agreement: dict[str, Any] | None = None
    """The labels, columns and scaling under which a user's own files are read."""


class JoinReply(_Strict):
    """What every answer to a greeting says."""

    client: Name
    fingerprint: Name
    scenario: dict[str, Any]
    """What the fingerprint was taken of, so that a refusal can name the key that differs."""


class DataSummary(JoinReply):
    """From a site that holds only its own file: its names, counts and moments, and no row."""

    kind: Literal["summary"] = "summary"
    summary: dict[str, Any]


class SiteCatalog(JoinReply):
    """Of the roster it has only the site's own row."""

    kind: Literal["hello"] = "hello"
    catalog: Catalog
    order: tuple[Count, ...]
    sizes: tuple[Count, ...]


class TrainRequest(_Strict):
    """A job. Its parts are the download."""

    kind: Literal["train"] = "train"
    start: Count | None
    """The state to start from, named by the job that led to it. None is a new client's."""
    keep: tuple[Count, ...]
    """Other states that the server may yet go back to."""
    job: Job


class TrainReply(_Strict):
    """Answers work. Its parts are the upload."""

    kind: Literal["trained"] = "trained"
    reply: Reply


class ScoreRequest(_Strict):
    """An exam. Its part is the global model."""

    kind: Literal["score"] = "score"
    start: Count | None
    request: EvalRequest


class ScoreReply(_Strict):
    kind: Literal["scores"] = "scores"
    scores: tuple[TaskScore, ...]
    counts: tuple[ConfusionCounts, ...] = ()
    """Only in answer to a classifier's last exam: one for each model, summed over the tasks."""


class MeasureRequest(_Strict):
    """An inspection. Its part is the global model, if that one's features are wanted."""

    kind: Literal["measure"] = "measure"
    start: Count | None
    request: ResourceRequest


class MeasureReply(_Strict):
    kind: Literal["measured"] = "measured"
    usage: ResourceUsage

    @field_validator("usage")
    @classmethod
    def _possible(cls, usage: ResourceUsage) -> ResourceUsage:
        counts = [value for value in vars(usage).values() if isinstance(value, int)]
        if not all(0 <= count < 1 << 63 for count in counts):
            raise ValueError("a size or a count is out of range")
        if len(usage.curve) > LONGEST_CURVE + 1:
            raise ValueError("its curve is too long")
        return usage


class Shutdown(_Strict):
    """The run is finished. Its part is the global model."""

    kind: Literal["shutdown"] = "shutdown"
    start: Count | None
    begun: Count


class Refusal(_Strict):
    """From the server, why a site is turned away. From a site, why it cannot go on."""

    kind: Literal["refusal"] = "refusal"
    reason: Reason


class Receipt(_Strict):
    kind: Literal["receipt"] = "receipt"


Header = (
    JoinRequest
    | DataSummary
    | SiteCatalog
    | TrainRequest
    | TrainReply
    | ScoreRequest
    | ScoreReply
    | MeasureRequest
    | MeasureReply
    | Shutdown
    | Refusal
    | Receipt
)


class _Envelope(_Strict):
    header: Annotated[Header, Field(discriminator="kind")]
    parts: Annotated[tuple[Name, ...], Field(max_length=100)]
    """In the ledger's order, which Flower's records need not keep."""


@dataclass(frozen=True)
class Packet:
    header: Header
    parts: dict[str, bytes] = field(default_factory=dict)

    @property
    def message_type(self) -> str:
        kinds = {"train": MessageType.TRAIN, "score": MessageType.EVALUATE}
        return kinds.get(self.header.kind, MessageType.QUERY)

    def records(self) -> RecordDict:
        text = json.dumps({"header": self.header.model_dump(), "parts": list(self.parts)})
        arrays = {
            str(place): Array(dtype="uint8", shape=(len(data),), stype="fedcl", data=data)
            for place, data in enumerate(self.parts.values())
        }
        envelope = ConfigRecord({"protocol": PROTOCOL, "json": text})
        return RecordDict({"envelope": envelope, "parts": ArrayRecord(arrays)})

    @classmethod
    def read(cls, message: Message) -> "Packet":
        """Raises ValueError on anything that `records` could not have written."""
        try:
            record = message.content.config_records["envelope"]
            if record["protocol"] != PROTOCOL:
                raise ProtocolError(record["protocol"])
            text = record["json"]
            envelope = _Envelope.model_validate_json(text if isinstance(text, str) else "")
            arrays = message.content.array_records["parts"]
            parts = {name: arrays[str(place)].data for place, name in enumerate(envelope.parts)}
        except KeyError as error:
            raise ValueError(f"it has no record {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"][1:])) or "envelope"
            raise ValueError(f"{where}: {first['msg']}"[:300]) from None
        return cls(envelope.header, parts)

    def payload(self, device: torch.device) -> EncodedPayload:
        encoded = {name: unpack(data) for name, data in self.parts.items()}
        return encoded if device.type == "cpu" else map_tensors(lambda t: t.to(device), encoded)

    def weights(self, device: torch.device) -> Tensors:
        entries = self.payload(device)[WEIGHTS].entries if WEIGHTS in self.parts else {}
        return {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}


def refusal(reason: object) -> Packet:
    return Packet(Refusal(reason=str(reason)[:LONGEST_REASON]))


def site_refusal(error: InputError | RunError) -> Packet:
    """A site's refusal. An error in a file can quote its cells, so that stays at the site."""
    private = isinstance(error, InputError) and error.key.partition(".")[0] == "data"
    return refusal("its data cannot be used. Its own log says why." if private else error)


def pack_weights(weights: Tensors) -> dict[str, bytes]:
    return {WEIGHTS: pack(Encoded(weights))} if weights else {}
