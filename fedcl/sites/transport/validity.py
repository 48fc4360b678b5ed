"""The dates of certificates, and what to say when they or a clock are a problem."""

from datetime import UTC, datetime, timedelta

from cryptography import x509

from fedcl.core.errors import InputError
from fedcl.core.formatting import count

NOTICE = timedelta(days=90)
"""For this long before a certificate ends, parties warn of it and `fedcl certs` renews it."""
CLOCK_TOLERANCE = timedelta(hours=1)
RENEW = "Run `fedcl certs DIR` where the authority is, and put the renewed files in place."


def now() -> datetime:
    """The time by this machine's clock."""
    return datetime.now(UTC)


def is_near(end: datetime) -> bool:
    """Whether something that ends at this time is due for renewal."""
    return end - now() < NOTICE


def end_warning(what: str, end: datetime) -> str | None:
    """A warning, if the certificate that is called `what` is near its end or past it."""
    if not is_near(end):
        return None
    if end < now():
        return f"{what} ended on {end:%Y-%m-%d}. {RENEW}"
    days = round((end - now()) / timedelta(days=1))
    return f"{what} ends on {end:%Y-%m-%d}, in {count(days, 'day')}. {RENEW}"


def check_begun(what: str, certificate: x509.Certificate) -> None:
    """Raise InputError if a certificate seems to come from the future."""
    if now() < (first := certificate.not_valid_before_utc):
        raise InputError(
            f"{what} is only valid from {_minute(first)}, and {clock_reading()}. Either this clock "
            "is slow, or that of the machine which made the certificate is fast."
        )


def check_valid(what: str, certificate: x509.Certificate) -> None:
    """Raise InputError unless a certificate is valid now, by this machine's clock."""
    check_begun(what, certificate)
    if now() > (last := certificate.not_valid_after_utc):
        raise InputError(
            f"{what} expired at {_minute(last)}, and {clock_reading()}. If the clock is right, the "
            f"certificate must be renewed. {RENEW}"
        )


def clock_reading() -> str:
    """A clause with the time, by which a reader sees at once whether the clock is wrong."""
    return f"this machine's clock says {_minute(now())}"


def clock_warning(at_server: datetime) -> str | None:
    """A warning, if this machine's clock is far from the server's."""
    if abs(now() - at_server) < CLOCK_TOLERANCE:
        return None
    return f"A clock is wrong: {clock_reading()}, and the server's says {_minute(at_server)}."


def _minute(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
