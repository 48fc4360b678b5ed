"""Decodes downloads. Most clients are sent the same objects, and each of those is decoded once."""

from typing import NamedTuple

from fedcl.client.messages import EncodedPayload
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.network import WEIGHTS, Channel, Part, Payload, dense
from fedcl.network.broadcast import Received, receive


class Download(NamedTuple):
    """A download as one client has decoded it."""

    payload: Payload
    weights: Tensors
    """The weights from which the client's upload is a difference."""
    held: Tensors | None
    """What the client must keep, because its next download will be a difference from it."""


class DownloadDecoder:
    """Serves one batch of jobs. `first` are the weights that follow from the seed."""

    def __init__(self, channel: Channel, first: Tensors) -> None:
        self._channel = channel
        self._first = first
        self._parts: dict[tuple[int, int], Part] = {}
        self._received: dict[tuple[int, int], Received] = {}

    def decode(self, encoded: EncodedPayload, held: Tensors | None) -> Download:
        """The download of a client that holds `held`. Raises RunError if it is malformed."""
        try:
            return self._decode(encoded, held)
        except ValueError as error:
            raise RunError(f"the download cannot be decoded: {error}") from None

    def _decode(self, encoded: EncodedPayload, held: Tensors | None) -> Download:
        if not self._channel.follows:
            payload = self._decode_parts(encoded, held, {})
            weights = dense(payload, WEIGHTS)
            return Download(payload, weights, weights if self._channel.sparsifies else None)
        if WEIGHTS not in encoded:
            return Download(self._decode_parts(encoded, None, {}), {}, held)
        key = id(encoded[WEIGHTS]), id(held)
        if key not in self._received:
            self._received[key] = receive(self._channel, encoded[WEIGHTS], held, self._first)
        part, model, anchor = self._received[key]
        payload = self._decode_parts(encoded, model, {WEIGHTS: part})
        weights = model | dense(payload, WEIGHTS)
        return Download(payload, weights, anchor)

    def _decode_parts(
        self, encoded: EncodedPayload, reference: Tensors | None, payload: Payload
    ) -> Payload:
        """`payload`, with the parts that it still lacks."""
        for name in [name for name in encoded if name not in payload]:
            key = id(encoded[name]), id(reference)
            if key not in self._parts:
                self._parts[key] = self._channel.decode(name, encoded[name], reference, payload)
            payload[name] = self._parts[key]
        return payload
