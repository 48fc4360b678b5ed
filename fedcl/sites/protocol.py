"""The messages between a server and a site: a validated JSON header, and tensors as named arrays.

The server sends each request, and the site answers it with one reply or with a `Refusal`.

A new message touches three files:

1. Here, subclass `Header` for the request and for the reply, and raise `PROTOCOL`, so that a site
   of an older release is told to upgrade. Tensors travel beside the header, in `Packet.parts`.
   If the reply tells figures, name them in the request's `asks_for`, which `join --preview` lists.
2. In `client/site.py`, answer the request in a new case of `Site._answer`. A private site refuses
   it unless its header says that it is `safe_under_privacy`.
3. In `server/runtime.py`, send it from a method of `RemoteRuntime`, such as `open_round` or
   `close_round`, and check the reply there, since a site may send anything.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.alias_generators import to_snake

from fedcl.client import messages
from fedcl.client.messages import Count
from fedcl.core.tensors import Tensors, map_tensors
from fedcl.data import Catalog
from fedcl.inference.in_use import Version
from fedcl.network import WEIGHTS
from fedcl.network.records import (
    CONFIG,
    EXAMPLES,
    METRICS,
    from_record,
    record_name,
    to_record,
)
from fedcl.objectives.final import FinalCounts
from fedcl.scenario.schema import LONGEST_CURVE

PROTOCOL = 7
"""The protocol's version. Every packet carries it outside its JSON, where any release can read it.
Raise it with each change to a header, because headers refuse unknown fields."""
LONGEST_REASON = 2000
_PREFIX = "fedcl-"

Name = Annotated[str, Field(min_length=1, max_length=100)]
Reason = Annotated[str, Field(max_length=LONGEST_REASON)]


class ProtocolError(ValueError):
    """The other party uses another version of the protocol."""

    def __init__(self, theirs: object) -> None:
        super().__init__(
            f"it speaks protocol {theirs!r:.20}, and this fedcl speaks {PROTOCOL}. Install the "
            "same release of fedcl on both"
        )


HEADERS: dict[str, type["Header"]] = {}
"""Every class of message, by its `kind`."""


class Header(BaseModel):
    """The JSON part of a message. Its `kind` on the wire is its class's name in snake case."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)
    kind: ClassVar[str]
    message_type: ClassVar[str] = MessageType.QUERY
    safe_under_privacy: ClassVar[bool] = False
    """Whether a private site answers this request: its answer is paid for, or tells of no row."""
    asks_for: ClassVar[str] = ""
    """The figures that a site discloses in its answer, as `join --preview` lists them."""

    def __init_subclass__(cls) -> None:
        cls.kind = to_snake(cls.__name__)
        HEADERS[cls.kind] = cls


class JoinRequest(Header):
    """The server's first message to a new node. It asks which client the node is."""

    safe_under_privacy: ClassVar[bool] = True

    run: Name
    wants: Literal["site_catalog", "data_summary"] = "site_catalog"
    """The kind of reply that the server needs."""
    agreement: dict[str, Any] | None = None
    """The labels, columns and scaling under which a user's own files are read."""
    forgotten: tuple[Count, ...] = ()
    """For each time that a site was forgotten, the first job whose state it has touched."""


class JoinReply(Header):
    """What every reply to a `JoinRequest` says: which client the site is, and its scenario."""

    client: Name
    fingerprint: Name
    scenario: dict[str, Any]
    """What the fingerprint was taken of, so that a refusal can name the key that differs."""
    process: Name
    """A random id, by which the server tells a process that redials from a second process."""
    code: dict[str, str] = {}
    """The digests of the own files of its model and methods, by their names."""


class DataSummary(JoinReply):
    """Describes a site's own file by its names, counts and moments. It holds no row."""

    summary: dict[str, Any]


class SiteCatalog(JoinReply):
    """Describes the data as a site sees it, with that site's task order and row counts."""

    catalog: Catalog
    order: tuple[Count, ...]
    sizes: tuple[Count, ...]
    states: tuple[Count, ...]
    """The saved states that the site holds, by the serial numbers of their jobs."""
    model: dict[str, Any] | None = None
    """In a Flower app, the roles of the model's tensors. The parts are those that methods add."""
    first_weights: Count | None = None
    """The checksum of the site's untrained model, where a download may begin at that."""


class Ping(Header):
    """Asks whether a site is still there. It answers with a `Receipt`."""

    safe_under_privacy: ClassVar[bool] = True


class TrainRequest(Header):
    """Asks a site to run a training job. The packet's parts are the download."""

    message_type: ClassVar[str] = MessageType.TRAIN
    safe_under_privacy: ClassVar[bool] = True

    start: Count | None
    """The serial number of the job whose resulting state to start from. None for a new client."""
    keep: tuple[Count, ...]
    """Older states that the site must keep, because the server may resume from a checkpoint."""
    job: messages.Job


class TrainReply(Header):
    """The result of a training job. The packet's parts are the upload."""

    reply: messages.Reply


class SumRequest(Header):
    """A step of a secure sum. The packet's part is a message of `fedcl.privacy.secure`."""

    message_type: ClassVar[str] = MessageType.TRAIN
    safe_under_privacy: ClassVar[bool] = True


class UploadRequest(SumRequest):
    """The step that fetches the masked update. A site may take far longer over it."""


class SumReply(Header):
    """A site's answer to a step of a secure sum. It has no part if the site is in no sum."""


class ScoreRequest(Header):
    """Asks a site to score models on its rows. The packet's part is the global model."""

    message_type: ClassVar[str] = MessageType.EVALUATE
    safe_under_privacy: ClassVar[bool] = True
    asks_for: ClassVar[str] = "its scores, with a classifier's confusion matrix and histograms"

    start: Count | None
    request: messages.EvalRequest


class ScoreReply(Header):
    """A site's score for each task and model that it was asked about."""

    scores: tuple[messages.TaskScore, ...]
    counts: tuple[FinalCounts, ...] = ()
    """Only in the last evaluation: one for each model, summed over the tasks."""


class MeasureRequest(Header):
    """Asks for a site's resource usage. The global model is sent if its features are needed."""

    asks_for: ClassVar[str] = "the sizes of its model and state"

    start: Count | None
    request: messages.ResourceRequest


class MeasureReply(Header):
    """What a site stores and has computed."""

    usage: messages.ResourceUsage

    @field_validator("usage")
    @classmethod
    def _possible(cls, usage: messages.ResourceUsage) -> messages.ResourceUsage:
        counts = [value for value in vars(usage).values() if isinstance(value, int)]
        if not all(0 <= count < 1 << 63 for count in counts):
            raise ValueError("a size or a count is out of range")
        if len(usage.curve) > LONGEST_CURVE + 1:
            raise ValueError("its curve is too long")
        return usage


class ModelOffer(Header):
    """What a site needs to build its final models. The packet's part is the final global model."""

    start: Count | None
    begun: Count
    rounds: Count | None = None
    """The run's rounds as the server counts them, which are part of the model's version."""


class ModelTrial(ModelOffer):
    """Asks a site whether it would put the final models into use. It answers with a `Judgement`."""

    asks_for: ClassVar[str] = "whether a new model passes on its rows, and which periods look odd"


class Shutdown(ModelOffer):
    """Tells a site that the run is finished, and hands the final models over."""

    safe_under_privacy: ClassVar[bool] = True

    outvoted: bool = False
    """Whether most sites hold the models back, so that every site must."""


class Refusal(Header):
    """From the server, why a site is turned away. From a site, why it cannot go on."""

    safe_under_privacy: ClassVar[bool] = True

    reason: Reason
    final: bool = True
    """If false, other rows may mend the cause, so a site that follows its files stays."""


class Receipt(Header):
    """Confirms that a site is there, or that it has saved its final models."""


class Judgement(Receipt):
    """The receipt for the final models, with the site's verdict on them. It tells no score.

    A private site sends a plain `Receipt`, since its verdict depends on its rows.
    """

    version: Version
    in_use: Version
    compared: bool
    """Whether the site has tested the model against an earlier one."""
    unlike: tuple[Name, ...]
    """The new periods on whose rows the earlier model is far worse than on its own periods."""

    @property
    def held_back(self) -> bool:
        """Whether the site has kept the model that it had."""
        return self.in_use != self.version


H = TypeVar("H", bound=Header)


class _Envelope(BaseModel, strict=True, alias_generator=lambda name: _PREFIX + name):
    """The keys of a message's `config` record that hold all of a packet but its tensors.

    They share that record with a user's own keys, because Flower's mods expect only one.
    """

    protocol: int
    kind: Name
    header: str
    """The header's fields, as JSON."""
    parts: Annotated[list[Name], Field(max_length=100)]
    """The parts' names in the ledger's order, which Flower's records need not keep."""


def is_packet(message: Message) -> bool:
    """Whether fedcl wrote this message."""
    return message.has_content() and _PREFIX + "protocol" in message.content.get(CONFIG, {})


@dataclass(frozen=True)
class Packet:
    """One message between the server and a client: a header, and a record for each part."""

    header: Header
    parts: dict[str, ArrayRecord] = field(default_factory=dict)

    @property
    def message_type(self) -> str:
        """The Flower message type under which the packet is sent."""
        return self.header.message_type

    def records(self, config: Mapping[str, Any] | None = None) -> RecordDict:
        """The packet as the content of a Flower message, with a user's `config` beside it."""
        header = self.header
        envelope: dict[str, Any] = {
            "protocol": PROTOCOL,
            "kind": header.kind,
            "header": json.dumps(header.model_dump()),
            "parts": list(self.parts),
        }
        content = RecordDict({record_name(name): part for name, part in self.parts.items()})
        prefixed = {_PREFIX + key: value for key, value in envelope.items()}
        content[CONFIG] = ConfigRecord({**(config or {}), **prefixed})
        if isinstance(header, TrainReply):
            reply = header.reply
            content[METRICS] = MetricRecord({EXAMPLES: reply.examples, "train_loss": reply.loss})
        return content

    @classmethod
    def read(cls, message: Message) -> "Packet":
        """The packet in a Flower message. Raises ValueError if there is none."""
        if not is_packet(message):
            raise ValueError("it is not a message of this release of fedcl")
        try:
            record = message.content.config_records[CONFIG]
            if record[_PREFIX + "protocol"] != PROTOCOL:
                raise ProtocolError(record[_PREFIX + "protocol"])
            envelope = _Envelope.model_validate(dict(record))
            header = HEADERS[envelope.kind].model_validate_json(envelope.header)
            arrays = message.content.array_records
            parts = {name: arrays[record_name(name)] for name in envelope.parts}
        except KeyError as error:
            raise ValueError(f"the record or kind {error} is missing or unknown") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "header"
            raise ValueError(f"{where}: {first['msg']}"[:300]) from None
        return cls(header, parts)

    def expect(self, reply_type: type[H]) -> H:
        """The header, which must be of this type. Raises ValueError if it is of another."""
        if not isinstance(self.header, reply_type):
            raise ValueError(f"it sent a {type(self.header).__name__}, not a {reply_type.__name__}")
        return self.header

    def payload(self, device: torch.device) -> messages.EncodedPayload:
        """The parts, unpacked onto `device` but not yet decoded."""
        encoded = {name: from_record(record) for name, record in self.parts.items()}
        return encoded if device.type == "cpu" else map_tensors(lambda t: t.to(device), encoded)

    def weights(self, device: torch.device) -> Tensors:
        """The model that the packet carries, or an empty dict if it carries none."""
        entries = self.payload(device)[WEIGHTS].entries if WEIGHTS in self.parts else {}
        return {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}


def refusal(reason: object, final: bool = True) -> Packet:
    """A `Refusal` with this reason, cut to the length that the protocol allows."""
    return Packet(Refusal(reason=str(reason)[:LONGEST_REASON], final=final))


def pack_weights(weights: Tensors) -> dict[str, ArrayRecord]:
    """A model as a packet's parts, with no compression."""
    return {WEIGHTS: to_record(weights)} if weights else {}
