"""The one call that a site makes: a stream of Flower's messages each way, cut into chunks.

A message is a frame with its length, and then that many bytes of Flower's protobuf.
"""

from collections.abc import Iterable, Iterator

from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as Proto

from fedcl.core.errors import RunError

SERVICE, METHOD = "fedcl.Link", "Attend"
CHUNK = 1 << 20
LIMIT = 1 << 30
"""The largest message, unless the server is told otherwise."""
CEILING = (1 << 31) - 1
"""The largest that protobuf can hold."""


def serialise(message: Message, limit: int) -> bytes:
    """A message as protobuf. Raises RunError if it takes more than `limit` bytes."""
    # Counted first, because protobuf fails in its own ways on what it cannot hold.
    arrays = message.content.array_records.values() if message.has_content() else ()
    size = sum(len(array.data) for record in arrays for array in record.values())
    if size > limit:
        raise RunError(_too_large(size, limit))
    data: bytes = message_to_proto(message).SerializeToString()
    if len(data) > limit:
        raise RunError(_too_large(len(data), limit))
    return data


def frames(data: bytes) -> Iterator[bytes]:
    """Cut a serialised message into a frame with its length, and chunks."""
    yield len(data).to_bytes(8, "little")
    for start in range(0, len(data), CHUNK):
        yield data[start : start + CHUNK]


def messages(stream: Iterable[bytes], limit: int) -> Iterator[Message]:
    """Join frames into messages of at most `limit` bytes. Raises ValueError on anything else."""
    chunks = iter(stream)
    for head in chunks:
        if len(head) != 8:
            raise ValueError("a message does not begin with its length")
        size, data = int.from_bytes(head, "little"), bytearray()
        if size > limit:
            raise ValueError(_too_large(size, limit))
        while len(data) < size:
            chunk = next(chunks, None)
            if chunk is None:
                return
            data += chunk
        if len(data) > size:
            raise ValueError("a message is longer than it was said to be")
        yield _parse(bytes(data))


def _too_large(size: int, limit: int) -> str:
    return (
        f"a message of {size:,} bytes is over the limit of {limit:,}. Raise the server's "
        "--max-message, up to 2 GB, or compress what is sent."
    )


def _parse(data: bytes) -> Message:
    try:
        return message_from_proto(Proto.FromString(data))
    except Exception as error:  # Flower's decoders raise whatever they run into
        raise ValueError("a message is not one of Flower's") from error
