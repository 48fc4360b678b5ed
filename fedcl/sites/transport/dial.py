"""A site's end: it dials out, answers what it is sent, and dials again when the link breaks."""

import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import grpc
from flwr.app import Message

from fedcl.core.errors import InputError, RunError
from fedcl.sites.transport import stream
from fedcl.sites.transport.channel import (
    explain_dates,
    explain_tls_error,
    open_channel,
    split_address,
)
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.proxy import explain_refusal, proxy_for
from fedcl.sites.transport.upkeep import Upkeep

FIRST_RETRY_S = 0.1
LONGEST_RETRY_S = 4.0
LAST_REPLY_S = 10.0
"""How long a site that is leaving waits for its last reply to get through."""
NEWS_S = 0.5
"""How often a site that has a connection is asked whether it has news."""

_FINAL = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.INVALID_ARGUMENT)


class UnreachableError(RunError):
    """The server did not answer for as long as the site would wait."""


class Responder(Protocol):
    """Answers the server's messages at a site."""

    @property
    def over(self) -> bool:
        """Whether it has given its last reply."""

    def answer(self, message: Message) -> Message:
        """The reply to one message."""


def answer_server(
    address: str,
    credentials: Credentials,
    responder: Responder,
    note: Callable[[str], None],
    wait_s: float = math.inf,
    *,
    has_news: Callable[[], bool] | None = None,
) -> None:
    """Answer the server until `responder` is over. Raises InputError if the site is turned away.

    A site only ever answers. So when it `has_news` it dials again, and the server greets it anew.
    """
    delay = FIRST_RETRY_S
    heard = time.monotonic()
    said = False
    said_dates = False
    jitter = random.Random()  # so that sites do not all come back at one instant
    proxy = proxy_for(split_address(address)[0])
    server = f"{address}, through the proxy at {proxy}," if proxy else address
    upkeep = Upkeep(credentials, note)
    with upkeep.watching():
        while True:
            try:
                for _ in _answer_connection(address, upkeep.current(), responder, has_news):
                    delay = FIRST_RETRY_S
                    heard = time.monotonic()
                    said = False
                    said_dates = False
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.CANCELLED and has_news and has_news():
                    said = True  # The site has hung up itself.
                    heard = time.monotonic()
                # A following site outlasts a wrong clock, and a renewal that comes too late.
                dates = explain_dates(error, address) if has_news else None
                if dates is None:
                    _raise_if_final(error, address, credentials)
                elif not said_dates:
                    note(f"No connection can be made: {dates}")
                    said_dates = True
            if responder.over:
                return
            if not said:
                note(f"The server at {server} does not answer. Trying again until it does.")
                heard = time.monotonic()
                said = True
            if time.monotonic() - heard >= wait_s:
                raise UnreachableError(f"the server at {server} has not answered for {wait_s:g} s")
            time.sleep(delay * jitter.uniform(0.5, 1))
            delay = min(2 * delay, LONGEST_RETRY_S)


def _raise_if_final(error: grpc.RpcError, address: str, credentials: Credentials) -> None:
    """Raise InputError if dialling again cannot help."""
    if error.code() in _FINAL:
        raise InputError(f"the server turned this site away: {error.details()}") from None
    if reason := explain_refusal(error, address) or explain_tls_error(error, address, credentials):
        raise InputError(reason) from None


def _answer_connection(
    address: str,
    credentials: Credentials,
    responder: Responder,
    has_news: Callable[[], bool] | None,
) -> Iterator[None]:
    """One connection. It yields after each reply."""
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    chunks = (chunk for data in iter(outbox.get, None) for chunk in stream.frames(data))
    with open_channel(address, credentials) as channel:
        call = channel.stream_stream(f"/{stream.SERVICE}/{stream.METHOD}")(chunks)
        try:
            with _hanging_up_on(has_news, call.cancel):
                for message in _readable(call):
                    outbox.put(stream.serialise(responder.answer(message), stream.CEILING))
                    if responder.over:
                        break
                    yield
        finally:
            outbox.put(None)
        # The server hangs up once it has read everything.
        timer = threading.Timer(LAST_REPLY_S, call.cancel)
        timer.daemon = True
        timer.start()
        with suppress(grpc.RpcError):
            for _ in call:
                pass
        timer.cancel()


@contextmanager
def _hanging_up_on(
    has_news: Callable[[], bool] | None, hang_up: Callable[[], object]
) -> Iterator[None]:
    """A thread asks for news, because the site's own is blocked while it waits for a message."""
    closed = threading.Event()

    def watch(has_news: Callable[[], bool]) -> None:
        while not closed.wait(NEWS_S):
            if has_news():
                hang_up()
                return

    if has_news:
        threading.Thread(target=watch, args=(has_news,), daemon=True).start()
    try:
        yield
    finally:
        closed.set()


def _readable(call: Iterator[bytes]) -> Iterator[Message]:
    try:
        yield from stream.messages(call, stream.CEILING)
    except ValueError as error:
        raise RunError(f"the server cannot be understood: {error}") from None
