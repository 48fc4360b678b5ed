"""The one call that a site makes: a stream of Flower's messages each way, cut into chunks.

A message is a frame with its length, and then that many bytes of Flower's protobuf.
"""

import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as Proto

from fedcl.core.errors import RunError
from fedcl.sites.transport.channel import SERVICE as SERVICE

METHOD = "Attend"
CHUNK = 1 << 20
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


def frames(data: bytes | IO[bytes]) -> Iterator[bytes]:
    """Cut a serialised message into a frame with its length, and chunks. A file is closed."""
    with io.BytesIO(data) if isinstance(data, bytes) else data as file:
        yield file.seek(0, io.SEEK_END).to_bytes(8, "little")
        file.seek(0)
        yield from iter(lambda: file.read(CHUNK), b"")


def spool(folder: Path | None) -> IO[bytes]:
    """A buffer that moves to a nameless file in `folder` once it is larger than a chunk."""
    return tempfile.SpooledTemporaryFile(CHUNK, dir=str(folder) if folder else None)


def unparsed(
    stream: Iterable[bytes], limit: Callable[[], int], buffer: Callable[[], IO[bytes]]
) -> Iterator[IO[bytes]]:
    """Join frames into a `buffer` for each message. Raises ValueError on anything but frames, and
    before reading a message of more than `limit()` bytes."""
    chunks = iter(stream)
    for head in chunks:
        if len(head) != 8:
            raise ValueError("a message does not begin with its length")
        size = int.from_bytes(head, "little")
        data = buffer()
        if size > limit():
            raise ValueError(_too_large(size, limit()))
        while data.tell() < size:
            chunk = next(chunks, None)
            if chunk is None:
                return
            data.write(chunk)
        if data.tell() > size:
            raise ValueError("a message is longer than it was said to be")
        yield data


def messages(stream: Iterable[bytes], limit: int) -> Iterator[Message]:
    """Join frames into messages of at most `limit` bytes. Raises ValueError on anything else."""
    return map(parse, unparsed(stream, lambda: limit, io.BytesIO))


def _too_large(size: int, limit: int) -> str:
    return (
        f"a message of {size:,} bytes is over the limit of {limit:,}. Raise the server's "
        "--max-message, up to 2 GB, or compress what is sent."
    )


def parse(data: IO[bytes]) -> Message:
    """The message in a buffer, which is then closed. Raises ValueError if it holds none."""
    try:
        with data:
            data.seek(0)
            proto = Proto.FromString(data.read())
        return message_from_proto(proto)
    except Exception as error:  # Flower's decoders raise whatever they run into
        raise ValueError("a message is not one of Flower's") from error
