"""The gRPC channel to a server: its address, and the settings of both ends."""

import re

import grpc

from fedcl.core.errors import InputError
from fedcl.sites.transport import validity
from fedcl.sites.transport.credentials import AUTHORITY, Credentials
from fedcl.sites.transport.proxy import is_loopback, proxy_for

SERVICE = "fedcl.Link"
DESCRIBE = "Describe"
"""The call of `fedcl health`. It returns the server's protocol and scenario as JSON."""
SERVER_TIME = "fedcl-time"
SERVER_END = "fedcl-certificate-end"
"""The metadata of that call: the server's clock and the end of its certificate, in ISO 8601."""
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
"""A link that falls silent is closed within 30 s, also while a site trains."""


def split_address(address: str, option: str = "--address") -> tuple[str, int]:
    """The host and the port of `HOST:PORT`. Raises InputError for any other text."""
    found = re.fullmatch(r"(\[[0-9a-f:.]+\]|[\w.-]+):(\d{1,5})", address, re.ASCII | re.IGNORECASE)
    if not found or int(found[2]) > 65535:
        raise InputError(f"{option} takes HOST:PORT, such as localhost:9092, not {address!r}")
    return found[1], int(found[2])


def open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    """Open a channel to the server with mutual TLS."""
    host, _ = split_address(address)
    options = (
        *KEEPALIVE,
        ("grpc.enable_http_proxy", int(not is_loopback(host))),
        ("grpc.service_config_disable_resolution", 1),
        # A shared pool would remember an earlier failure, and add its own back-off to ours.
        ("grpc.use_local_subchannel_pool", 1),
    )
    tls = grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )
    return grpc.secure_channel(f"dns:///{address}", tls, options)


def explain_dates(error: grpc.RpcError, address: str) -> str | None:
    """Why TLS failed, if the cause is the dates in the server's certificate."""
    details = error.details() or ""
    certificate = f"the certificate of the server at {address}"
    if "certificate is not yet valid" in details:
        return f"{certificate} is not valid yet, and {validity.clock_reading()}. Is the clock slow?"
    if "certificate has expired" in details:
        return (
            f"{certificate} has expired, and {validity.clock_reading()}. If the clock is right, "
            "the server's operator must renew it with `fedcl certs`."
        )
    return None


def explain_tls_error(error: grpc.RpcError, address: str, credentials: Credentials) -> str | None:
    """Why TLS failed, or None if trying again may help. gRPC tells this only in its wording."""
    details = error.details() or ""
    host, _ = split_address(address)
    if re.search(r"not in peer certificate|hostname verification", details, re.IGNORECASE):
        return (
            f"the server's certificate is not for '{host}'. Its operator can add that with "
            f"`fedcl certs DIR --host {host}`."
        )
    if dates := explain_dates(error, address):
        return dates
    if "CERTIFICATE_VERIFY_FAILED" in details:
        reason = (
            f"the server at {address} does not have a valid certificate from the CA in "
            f"{credentials.folder / AUTHORITY}. These certificates may belong to another CA."
        )
        if proxy := proxy_for(host):
            reason += f" Or the proxy at {proxy} inspects TLS, and must leave this server out."
        return reason
    return None
