"""One party's folder of certificates, as `fedcl certs` lays it out."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import NameOID

from fedcl.core.errors import InputError
from fedcl.sites.transport.validity import check_valid

KEY = "key.pem"
CERTIFICATE = "cert.pem"
AUTHORITY = "ca.pem"
REVOKED = "revoked.pem"
SERVER = "server"
CLIENT = "client"
"""The roles. A certificate has its role as its organisational unit."""


@dataclass(frozen=True)
class Credentials:
    """One party's private key and certificate, and the certificate of its authority, as PEM."""

    folder: Path
    key: bytes
    certificate: bytes
    authority: bytes

    @classmethod
    def of_server(cls, certs: Path) -> Self:
        """Read the server's credentials from `certs`, or from `server/` inside it."""
        credentials = cls.read(_within(certs, SERVER))
        if holder(x509.load_pem_x509_certificate(credentials.certificate))[0] != SERVER:
            raise InputError(f"{credentials.folder} holds a client's certificate, not the server's")
        return credentials

    @classmethod
    def of_client(cls, certs: Path, name: str) -> Self:
        """Read a client's credentials from `certs`, or from `clients/NAME/` inside it."""
        return cls.read(_within(certs, f"clients/{name}"))

    @classmethod
    def of_anyone(cls, certs: Path) -> Self:
        """Read the first credentials found in `certs`, whichever party's they are."""
        folders = [certs, certs / SERVER, *sorted(certs.glob("clients/*"))]
        return cls.read(next(filter(_has_certificate, folders), certs))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read and check one folder. A TLS handshake would fail on a fault without saying why."""
        credentials = cls(
            folder, *(read_file(folder / name) for name in (KEY, CERTIFICATE, AUTHORITY))
        )
        certificate, authority = (read_certificate(folder / n) for n in (CERTIFICATE, AUTHORITY))
        try:
            key = load_pem_private_key(credentials.key, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise InputError(f"{folder / KEY} is not an unencrypted private key") from None
        if key.public_key() != certificate.public_key():
            raise InputError(f"{folder / KEY} is not the key of {folder / CERTIFICATE}")
        try:
            certificate.verify_directly_issued_by(authority)
        except (ValueError, TypeError, InvalidSignature):
            raise InputError(
                f"{folder / CERTIFICATE} was issued by another CA than {folder / AUTHORITY}"
            ) from None
        check_valid(str(folder / CERTIFICATE), certificate)
        check_valid(str(folder / AUTHORITY), authority)
        return credentials

    @property
    def ends(self) -> dict[str, datetime]:
        """When the party's certificate and the authority's end, by what a message calls them."""
        files = {CERTIFICATE: self.certificate, AUTHORITY: self.authority}
        return {
            f"The certificate {self.folder / name}": end_of(text) for name, text in files.items()
        }

    @property
    def identity(self) -> tuple[object, ...]:
        """Who the party is, and the key of its authority. A renewal changes neither."""
        certificate = x509.load_pem_x509_certificate(self.certificate)
        authority = x509.load_pem_x509_certificate(self.authority)
        return *holder(certificate), authority.public_key()


class Revocations:
    """The server's revocation list. It is read at each check, so a change needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / REVOKED
        self._authority = read_certificate(folder / AUTHORITY)
        self._serials = read_revoked(self._path, self._authority)

    def __contains__(self, certificate: x509.Certificate) -> bool:
        # A list that is half copied, or gone, must not let anyone back in.
        with suppress(InputError):
            self._serials = self._serials | read_revoked(self._path, self._authority)
        return certificate.serial_number in self._serials


def holder(certificate: x509.Certificate | x509.CertificateSigningRequest) -> tuple[str, str]:
    """The role and the name of the party that a certificate was issued to."""
    role, name = (
        "".join(str(found.value) for found in certificate.subject.get_attributes_for_oid(oid))
        for oid in (NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.COMMON_NAME)
    )
    return role, name


def end_of(certificate: bytes) -> datetime:
    """When a certificate in PEM ends."""
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def key_digest(key: EllipticCurvePublicKey) -> str:
    """The first 32 hexadecimal digits of a public key's SHA-256, by which people compare keys."""
    data = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(data).hexdigest()[:32]


def read_file(path: Path) -> bytes:
    """A file's bytes. Raises InputError if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_certificate(path: Path) -> x509.Certificate:
    """The certificate in a PEM file. Raises InputError if the file holds none."""
    data = read_file(path)
    try:
        return x509.load_pem_x509_certificate(data)
    except ValueError:
        raise InputError(f"{path} is not a certificate") from None


def read_revoked(path: Path, authority: x509.Certificate) -> set[int]:
    """The serial numbers in a revocation list, which `authority` must have signed."""
    data = read_file(path)
    key = authority.public_key()
    with suppress(ValueError):
        revoked = x509.load_pem_x509_crl(data)
        if isinstance(key, EllipticCurvePublicKey) and revoked.is_signature_valid(key):
            return {entry.serial_number for entry in revoked}
    raise InputError(f"{path} is not a revocation list of this CA. Run `fedcl certs` again.")


def _within(certs: Path, party: str) -> Path:
    for folder in (certs, certs / party):
        if _has_certificate(folder):
            return folder
    raise InputError(
        f"there is no certificate in {certs} or {certs / party}. `fedcl certs` makes them."
    )


def _has_certificate(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / CERTIFICATE).is_file()
    return False
