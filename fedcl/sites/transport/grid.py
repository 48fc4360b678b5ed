"""The server's end: Flower's `Grid`, in which each open connection is one node."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Self

import grpc
from cryptography import x509
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from grpc_health.v1 import health, health_pb2_grpc

from fedcl.core.errors import InputError, RunError
from fedcl.sites.transport import stream, validity
from fedcl.sites.transport.channel import (
    DESCRIBE,
    KEEPALIVE,
    SERVER_END,
    SERVER_TIME,
    split_address,
)
from fedcl.sites.transport.credentials import CLIENT, Credentials, Revocations, holder
from fedcl.sites.transport.upkeep import Upkeep

MAX_CONNECTIONS = 4
"""The connections that one site may hold. All but one are left over from cut links."""
RECHECK_S = 1.0
"""How often an idle connection is checked against the revocation list."""
SWAP_PAUSE_S = 0.5

_Ending = tuple[grpc.StatusCode, str]
_HUNG_UP: _Ending = (grpc.StatusCode.UNAVAILABLE, "the connection was closed")
_UNASKED = "a message answers nothing that this site was asked"
_REVOKED = "its certificate has been revoked"


@dataclass
class _Link:
    """One site's open connection."""

    name: str
    outbox: queue.SimpleQueue[IO[bytes] | _Ending] = field(default_factory=queue.SimpleQueue)
    unanswered: list[str] = field(default_factory=list)
    """The ids of the messages that it was sent, in the order in which it must answer them."""
    node: int = 0


class GrpcGrid(Grid):
    """A Flower `Grid` that listens for sites for as long as its `with` block lasts.

    A site that reconnects is a new node, and what was sent to the old node is never answered.
    Large messages wait in nameless files in `folder`, so that memory does not grow with the sites.
    `limit` is the largest message either way. Without it, `limit_replies` sets that of replies.
    `description` is what `fedcl health` is told.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        sites: int,
        note: Callable[[str], None],
        limit: int | None = None,
        *,
        folder: Path | None = None,
        description: bytes = b"{}",
    ) -> None:
        self._revoked = Revocations(credentials.folder)
        self._upkeep = Upkeep(credentials, note)
        self._offered = credentials
        """The certificates that gRPC was given last."""
        self._running = ExitStack()
        self._note = note
        self._limit = limit
        self._reply_limit = limit or stream.CEILING
        self._folder = folder
        self._description = description
        self._closed_for = dict[int, str]()
        self._run = Run.create_empty(1)
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._links: dict[int, _Link] = {}
        self._replies: dict[str, tuple[_Link, IO[bytes]]] = {}
        self._failure: OSError | None = None
        self._numbers = itertools.count(2)  # 1 is the server's own, in Flower
        methods = {
            stream.METHOD: grpc.stream_stream_rpc_method_handler(self._serve_site),
            DESCRIBE: grpc.unary_unary_rpc_method_handler(self._describe),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CONNECTIONS * sites + 64),
            [grpc.method_handlers_generic_handler(stream.SERVICE, methods)],
            # By default two servers would share a port, and each get some of the sites.
            options=(*KEEPALIVE, ("grpc.so_reuseport", 0)),
        )
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), self._server)
        # gRPC asks for the certificates at each handshake, so renewed ones need no restart.
        tls = grpc.dynamic_ssl_server_credentials(
            _tls_settings(credentials),
            self._renewed_settings,
            require_client_authentication=True,
        )
        host, port = split_address(address)
        try:
            self.address = f"{host}:{self._server.add_secure_port(f'{host}:{port}', tls)}"
        except RuntimeError:
            raise InputError(
                f"cannot listen on {address}: the port is taken, or the host is not this machine"
            ) from None

    def __enter__(self) -> Self:
        self._running.enter_context(self._upkeep.watching())
        self._server.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            for link in self._links.values():
                link.outbox.put(_HUNG_UP)
        self._server.stop(grace=1).wait()
        self._running.close()

    def certified_name(self, node: int) -> str | None:
        """The client name in a node's certificate, or None if the node is gone."""
        link = self._links.get(node)
        return link.name if link else None

    def why_closed(self, node: int) -> str | None:
        """Why a node that is gone was turned away. None if it left, or its link broke."""
        return self._closed_for.pop(node, None)

    def limit_replies(self, size: int) -> None:
        """Refuse replies of more bytes than this from now on, unless a `limit` was given."""
        self._reply_limit = self._limit or min(size, stream.CEILING)

    def pause(self, seconds: float) -> None:
        """Sleep, but only until a node comes, goes or replies."""
        self._changed.wait(seconds)
        self._changed.clear()

    def set_run(self, run: Run) -> None:
        """Set the Flower run that this grid belongs to."""
        self._run = run

    @property
    def run(self) -> Run:
        """The Flower run that this grid belongs to."""
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Build a message for a node."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        """The nodes that are connected."""
        with self._lock:
            return list(self._links)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue messages for their nodes, and return the messages' ids."""
        names = []
        for message in messages:
            names.append(str(next(self._numbers)))
            message.metadata.__dict__["_message_id"] = names[-1]  # as Flower's own grids do
            data = stream.spool(self._folder)
            try:
                data.write(stream.serialise(message, self._limit or stream.CEILING))
            except OSError as error:
                raise RunError(f"cannot write to {self._folder}: {error.strerror}") from error
            with self._lock:
                if link := self._links.get(message.metadata.dst_node_id):
                    link.unanswered.append(names[-1])
                    link.outbox.put(data)
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Take the replies to these messages that have arrived so far, one at a time."""
        if self._failure:
            raise RunError(f"cannot write to {self._folder}: {self._failure.strerror}")
        for name in [name for name in message_ids if name in self._replies]:
            link, data = self._replies.pop(name)
            try:
                reply = stream.parse(data)
                if reply.metadata.reply_to_message_id != name:
                    raise ValueError(_UNASKED)
            except ValueError as error:
                self._turn_away(link, grpc.StatusCode.INVALID_ARGUMENT, str(error))
            else:
                yield reply

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Send messages, and wait until each is answered, its node is gone or time is up."""
        names = self.push_messages(messages)
        began = time.monotonic()
        while timeout is None or time.monotonic() - began < timeout:
            with self._lock:
                if all(set(names).isdisjoint(link.unanswered) for link in self._links.values()):
                    break
            self.pause(0.05)
        return list(self.pull_messages(names))

    def _renewed_settings(self) -> grpc.ServerCertificateConfiguration | None:
        """The settings with renewed certificates, or None if gRPC has the current ones."""
        current = self._upkeep.current()
        if current == self._offered:
            return None
        self._offered = current
        # gRPC frees the old settings at once, and crashes if another handshake is just taking them.
        # New handshakes wait for this call, so a pause lets those that have begun get past that.
        time.sleep(SWAP_PAUSE_S)
        return _tls_settings(current)

    def _serve_site(
        self, chunks: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        certificate = _certificate(context)
        role, name = holder(certificate)
        if role != CLIENT:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "this is not a client's certificate")
        node = next(self._numbers)
        link = _Link(name, node=node)
        self._check(certificate, link, context)
        with self._lock:
            earlier = [other for other in self._links.values() if other.name == name]
            for old in earlier[: 1 - MAX_CONNECTIONS]:
                old.outbox.put(_HUNG_UP)
            self._links[node] = link
        # A callback, because gRPC drops this generator unfinished when a link breaks.
        if not context.add_callback(lambda: self._close(node, link)):
            self._close(node, link)
        self._changed.set()
        threading.Thread(target=self._listen, args=(link, chunks), daemon=True).start()
        while True:
            try:
                outgoing = link.outbox.get(timeout=RECHECK_S)
            except queue.Empty:
                outgoing = None
            self._check(certificate, link, context)
            if isinstance(outgoing, tuple):
                context.abort(*outgoing)
            elif outgoing is not None:
                yield from stream.frames(outgoing)

    def _describe(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        if _certificate(context) in self._revoked:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, _REVOKED)
        dates = {SERVER_TIME: validity.now(), SERVER_END: min(self._upkeep.current().ends.values())}
        context.set_trailing_metadata([(key, date.isoformat()) for key, date in dates.items()])
        return self._description

    def _check(
        self, certificate: x509.Certificate, link: _Link, context: grpc.ServicerContext
    ) -> None:
        if certificate in self._revoked:
            self._turn_away(link, grpc.StatusCode.PERMISSION_DENIED, _REVOKED)
            context.abort(grpc.StatusCode.PERMISSION_DENIED, _REVOKED)
        # It is the server's operator who can renew it.
        what = f"The certificate with which client {link.name} has connected"
        self._upkeep.warn(what, certificate.not_valid_after_utc)

    def _turn_away(self, link: _Link, code: grpc.StatusCode, reason: str) -> None:
        self._note(f"The connection of client {link.name} is closed: {reason.rstrip('.')}.")
        if link.node in self._links:
            self._closed_for[link.node] = reason.rstrip(".")
        link.outbox.put((code, reason))

    def _listen(self, link: _Link, chunks: Iterator[bytes]) -> None:
        buffer = partial(stream.spool, self._folder)
        try:
            for data in stream.unparsed(chunks, lambda: self._reply_limit, buffer):
                with self._lock:
                    if not link.unanswered:
                        raise ValueError(_UNASKED)
                    self._replies[link.unanswered.pop(0)] = link, data
                self._changed.set()
        except ValueError as error:
            self._turn_away(link, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            self._failure = error
        except grpc.RpcError:
            pass  # the link broke
        finally:
            link.outbox.put(_HUNG_UP)

    def _close(self, node: int, link: _Link) -> None:
        with self._lock:
            self._links.pop(node, None)
        link.outbox.put(_HUNG_UP)
        self._changed.set()


def _tls_settings(credentials: Credentials) -> grpc.ServerCertificateConfiguration:
    pair = credentials.key, credentials.certificate
    return grpc.ssl_server_certificate_configuration([pair], credentials.authority)


def _certificate(context: grpc.ServicerContext) -> x509.Certificate:
    return x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0])
