"""Finds the step at which the way to a server fails."""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import grpc

from fedcl.core.errors import RunError
from fedcl.sites.transport import channel, validity
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.proxy import explain_refusal, proxy_for, proxy_status

TIMEOUT_S = 5.0
CHECKS = ("name lookup", "port", "certificates")
_GRPC_PORT = 443
"""The port that gRPC dials if a proxy's address has none."""


def reach(
    address: str,
    credentials: Credentials,
    passed: Callable[[str], None],
    warn: Callable[[str], None],
) -> dict[str, Any]:
    """What the server says of itself. `passed` is told of each check that succeeds.

    `warn` is told of certificates that end soon, and of a clock that is wrong. Raises RunError,
    beginning with the name of the first check that fails.
    """
    _warn_of_ends(credentials.ends, warn)
    metadata: dict[str, str] = {}
    with channel.open_channel(address, credentials) as link:
        try:
            describe = link.unary_unary(f"/{channel.SERVICE}/{channel.DESCRIBE}")
            answer, call = describe.with_call(b"", TIMEOUT_S)
            metadata = dict(call.trailing_metadata())
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # as in an earlier release
                if proxy := proxy_for(channel.split_address(address)[0]):
                    _check_proxy(proxy, error, address)
                else:
                    _check_socket(address, passed)
                raise RunError(f"certificates: {_explain(error, address, credentials)}") from None
            answer = b"{}"
    for check in CHECKS:
        passed(check)
    with suppress(KeyError, ValueError, TypeError):  # An earlier release sends no dates.
        end = datetime.fromisoformat(metadata[channel.SERVER_END])
        _warn_of_ends({"The server's certificate": end}, warn)
        if warning := validity.clock_warning(datetime.fromisoformat(metadata[channel.SERVER_TIME])):
            warn(warning)
    with suppress(ValueError):
        if isinstance(about := json.loads(answer), dict):
            return about
    return {}


def _warn_of_ends(ends: dict[str, datetime], warn: Callable[[str], None]) -> None:
    for what, end in ends.items():
        if warning := validity.end_warning(what, end):
            warn(warning)


def _check_proxy(proxy: str, error: grpc.RpcError, address: str) -> None:
    """Behind a proxy, this machine need not be able to look the server up or to reach its port."""
    if refusal := explain_refusal(error, address):
        raise RunError(f"proxy: {refusal}")
    if status := proxy_status(error):
        raise RunError(
            f"proxy: the proxy at {proxy} cannot reach {address} (HTTP {status}). See whether "
            "`fedcl serve` is running, and whether a firewall lets the port through."
        )
    try:
        place = urlsplit(f"//{proxy}")
        socket.create_connection((place.hostname, place.port or _GRPC_PORT), TIMEOUT_S).close()
    except (OSError, ValueError) as failure:
        raise RunError(
            f"proxy: no proxy answers at {proxy} ({failure}). Correct https_proxy, or add the "
            "server's host to no_proxy."
        ) from None


def _check_socket(address: str, passed: Callable[[str], None]) -> None:
    host, port = channel.split_address(address)
    host = host.strip("[]")
    try:
        socket.getaddrinfo(host, port)
    except (OSError, UnicodeError) as error:
        raise RunError(f"name lookup: '{host}' has no address ({error})") from None
    passed("name lookup")
    try:
        socket.create_connection((host, port), TIMEOUT_S).close()
    except OSError as error:
        raise RunError(
            f"port: no server answers at {address} ({error.strerror or error}). See whether "
            "`fedcl serve` is running, and whether a firewall lets the port through."
        ) from None
    passed("port")


def _explain(error: grpc.RpcError, address: str, credentials: Credentials) -> str:
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return f"the server turns this party away: {error.details()}"
    return channel.explain_tls_error(error, address, credentials) or (
        f"{address} takes the connection and does not finish a TLS handshake. It may be another "
        "program, a server that is frozen, or one that does not accept this certificate, as when "
        "its clock is wrong."
    )
