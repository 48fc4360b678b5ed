"""The HTTP proxy through which gRPC reaches a server, and what its answers mean."""

import ipaddress
import os
import re
from contextlib import suppress
from http import HTTPStatus

import grpc

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXCEPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, which is never reached through a proxy."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def proxy_for(host: str) -> str | None:
    """HOST:PORT of the proxy that gRPC uses for `host`, without the password that it may have.

    gRPC does not tell which one it took, so this follows its rules.
    """
    url = _first_set(_PROXY_VARIABLES)
    exceptions = [entry.strip() for entry in _first_set(_EXCEPTION_VARIABLES).split(",")]
    if is_loopback(host) or any(_covers(entry, host) for entry in exceptions if entry):
        return None
    if not url.startswith("http://"):
        return None
    return url.removeprefix("http://").rpartition("@")[2].partition("/")[0]


def proxy_status(error: grpc.RpcError) -> int | None:
    """The HTTP status with which a proxy has declined. gRPC tells this only in its wording."""
    found = re.search(r"HTTP proxy returned response code (\d+)", error.details() or "")
    return int(found[1]) if found else None


def explain_refusal(error: grpc.RpcError, address: str) -> str | None:
    """Why a proxy refuses the way to `address`, or None if trying again may help."""
    status = proxy_status(error)
    if status is None or status in _PASSING or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return None
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        cure = "Give it your login, as in https_proxy=http://USER:PASSWORD@HOST:PORT."
    else:
        cure = "Ask its operator to allow that host and port."
    return (
        f"the proxy refuses to connect to {address} (HTTP {status}). {cure} If the server can be "
        "reached directly, add its host to no_proxy."
    )


def _first_set(variables: tuple[str, ...]) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _covers(exception: str, host: str) -> bool:
    with suppress(ValueError):
        network = ipaddress.ip_network(exception, strict=False)
        return ipaddress.ip_address(host.strip("[]")) in network
    return host.lower().endswith(exception.lower())
