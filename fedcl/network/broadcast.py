"""Downloads as differences that are the same for all clients.

After each merge the server codes one step from an anchor towards the merged model. The anchor plus
that step is the new global model, and what the step left out waits for the next. Every so often the
step is kept, and the global model becomes the anchor. Clients hold the anchor. Each is sent the
kept steps that it lacks, or the whole anchor if that is shorter, and then the latest step.

So the server keeps no copy of any client's weights, and all train from exactly the global model.
Where all clients train in every round, every step is kept.
"""

import struct
import zlib
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcl.core.tensors import Tensors, map_tensors, nbytes
from fedcl.network.arrays import WireReader, as_bytes, from_bytes, tensor_bytes
from fedcl.network.channel import Channel
from fedcl.network.encoded import CODED, WEIGHTS, Encoded, Part, dense
from fedcl.network.wire import pack, unpack

NOTHING = -1


class Start(IntEnum):
    """What a download's steps are applied to, beside the tensors that it brings whole."""

    HELD = 0
    SEED = 1
    """The first weights, which the client makes itself."""
    SCRATCH = 2


class CatchUp(NamedTuple):
    """What takes one client to the anchor."""

    start: Start
    whole: Tensors
    steps: tuple[Tensor, ...]


@dataclass
class Broadcast:
    """What the server remembers of its downloads. A checkpoint stores it.

    A version is a number of merges, and a step is the bytes of an encoded difference.
    """

    holds: NDArray[np.int64]
    """By client, the version at its last download that it has kept, or `NOTHING`."""
    checksum: int
    """That of the global model."""
    anchor: Tensors
    origin: Tensors | None
    """What the first of `steps` leads from, until that step is dropped."""
    version: int = 0
    steps: dict[int, Tensor] = field(default_factory=dict)
    """The latest kept steps, by the version that each has led to."""
    oldest: int = 0
    """The oldest version from which `steps` lead to the anchor."""
    latest: Tensor | None = None
    """The step from the anchor to the global model. None if they are the same."""
    residual: Tensors = field(default_factory=dict)
    balance: float = 0.0
    """The bytes that `bits` have given to the downloads so far, less those that were sent."""

    @classmethod
    def at(cls, weights: Tensors, clients: int) -> "Broadcast":
        """A broadcast that begins at `weights`, which no client holds yet."""
        holds = np.full(clients, NOTHING)
        return cls(holds=holds, checksum=checksum(weights), anchor=weights, origin=weights)

    def copy(self) -> "Broadcast":
        """A copy that the next round leaves alone."""
        return replace(self, holds=self.holds.copy())

    def publish(
        self, channel: Channel, merged: Tensors, *, key: int, budget: float | None, keep: bool
    ) -> Tensors:
        """Code the next step towards `merged`, and return the new global model."""
        owed = {name: value for name, value in self.residual.items() if name in merged}
        step, left = channel.encode(
            WEIGHTS, merged, reference=self.anchor, residual=owed, key=key, budget=budget
        )
        model = _stepped(channel, self.anchor, step)
        self.residual = left or {}
        self.version += 1
        self.checksum = checksum(model)
        self.latest = from_bytes(pack(step))
        if keep:
            self.steps = self.steps | {self.version: self.latest}
            self.anchor = model
            self.latest = None
            self._drop_old_steps()
        return model

    def restart(self, channel: Channel, weights: Tensors, version: int) -> Tensors:
        """Go on from `weights`, which no step has led to. Returns the global model.

        If the anchor has not moved yet it stays, so that new clients can still make it themselves.
        """
        has_moved = self.origin is None or bool(self.steps) or self.latest is None
        alike = {
            name: value
            for name, value in self.anchor.items()
            if not has_moved and name in weights and value.shape == weights[name].shape
        }
        self.holds = np.full_like(self.holds, NOTHING)
        self.anchor = self.origin = weights | alike
        self.steps = {}
        self.latest = None
        self.checksum = checksum(weights)
        if alike:
            weights = self.publish(channel, weights, key=version, budget=None, keep=False)
        self.version = self.oldest = version
        return weights

    def catch_up(self, held: int, first: Tensors) -> CatchUp:
        """The shortest way to the anchor, for a client that has the version `held`.

        `first` is the weights that the client can make from the seed, if it can.
        """
        if held >= self.oldest:
            missed = tuple(step for version, step in self.steps.items() if version > held)
            return CatchUp(Start.HELD, {}, missed)
        if self.origin is not None and first and first.keys() <= self.origin.keys():
            rest = {
                name: value
                for name, value in self.origin.items()
                if name not in first or not torch.equal(value, first[name])
            }
            if nbytes([rest, self.steps]) < nbytes(self.anchor):
                return CatchUp(Start.SEED, rest, tuple(self.steps.values()))
        return CatchUp(Start.SCRATCH, self.anchor, ())

    def unsent(self, clients: NDArray[np.bool_]) -> int:
        """The bytes of the kept steps that these clients have yet to be sent."""
        lacking = np.searchsorted(np.sort(self.holds[clients]), list(self.steps))
        return int(lacking @ np.array([len(step) for step in self.steps.values()], np.int64))

    def message(self, way: CatchUp, wanted: Encoded | None) -> Encoded:
        """A download's `weights`. `wanted` is what the strategy sends, coded against the global
        model, or None if it sends just that."""
        latest = b"" if self.latest is None else as_bytes(self.latest)
        pieces = [*map(as_bytes, way.steps), latest, pack(wanted) if wanted else b""]
        head = struct.pack("<BII", way.start, self.checksum, len(way.steps))
        body = b"".join(struct.pack("<I", len(piece)) + piece for piece in pieces)
        return Encoded({**way.whole, CODED: from_bytes(head + body)})

    def _drop_old_steps(self) -> None:
        """Drop the steps that every client has, and those that cost more than the whole model."""
        excess = nbytes(self.steps) - nbytes(self.anchor)
        furthest_behind = int(self.holds.min())
        for version, step in list(self.steps.items()):
            if version > furthest_behind and excess <= 0:
                break
            excess -= len(step)
            del self.steps[version]
            self.oldest = version
            self.origin = None


class Received(NamedTuple):
    """A download's `weights` as the client decodes them."""

    part: Part
    model: Tensors
    """The global model."""
    anchor: Tensors | None
    """What the client must keep for its next download. None if that is just the first weights."""


def receive(channel: Channel, encoded: Encoded, held: Tensors | None, first: Tensors) -> Received:
    """Decode a `Broadcast.message`. Raises ValueError unless it leads to the server's model."""
    whole = {name: entry for name, entry in encoded.entries.items() if isinstance(entry, Tensor)}
    if len(whole) < len(encoded.entries) or CODED not in whole:
        raise ValueError("it is not a difference")
    reader = WireReader(as_bytes(whole.pop(CODED)))
    starts = {Start.HELD: first if held is None else held, Start.SEED: first, Start.SCRATCH: {}}
    anchor = starts[Start(reader.number(1))]
    expected = reader.number(4)
    if whole:
        anchor = anchor | whole
    for _ in range(reader.number(4)):
        anchor = _stepped(channel, anchor, _next_piece(reader, channel) or Encoded({}))
    latest = _next_piece(reader, channel)
    model = _stepped(channel, anchor, latest) if latest else anchor
    wanted = _next_piece(reader, channel)
    if len(reader.rest):
        raise ValueError("something follows its end")
    if checksum(model) != expected:
        raise ValueError("it does not lead to the server's model from what this client holds")
    part = channel.decode(WEIGHTS, wanted, model) if wanted else model
    return Received(part, model, None if anchor is first else anchor)


def checksum(weights: Tensors) -> int:
    """A CRC-32 of the tensors' names and bits, by which two parties see that they hold the same."""
    crc = 0
    for name in sorted(weights):
        crc = zlib.crc32(tensor_bytes(weights[name]), zlib.crc32(name.encode(), crc))
    return crc


def _stepped(channel: Channel, model: Tensors, step: Encoded) -> Tensors:
    return model | dense({WEIGHTS: channel.decode(WEIGHTS, step, model)}, WEIGHTS)


def _next_piece(reader: WireReader, channel: Channel) -> Encoded | None:
    if not (data := bytes(reader.take(reader.number(4)))):
        return None
    return map_tensors(lambda tensor: tensor.to(channel.model.device), unpack(data))
