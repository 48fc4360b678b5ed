"""A federation's own certificate authority, for `fedcl certs`. Asking twice changes nothing.

A renewal signs the same key and name again. So old and renewed files accept each other until the
old ones end, and the parties can change over one at a time.
"""

import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from filelock import FileLock

from fedcl.core.disk import deny_others
from fedcl.core.errors import InputError, suggest
from fedcl.sites.transport import validity
from fedcl.sites.transport.credentials import (
    AUTHORITY,
    CERTIFICATE,
    CLIENT,
    KEY,
    REVOKED,
    SERVER,
    holder,
    key_digest,
    read_certificate,
    read_file,
    read_revoked,
)

LIFETIME = timedelta(days=3650)
SKEW = timedelta(days=1)
"""Certificates are dated back by this much, for machines whose clocks are behind."""
LOOPBACK = ("localhost", "127.0.0.1", "::1")
REQUEST = "request.pem"

_PEM = serialization.Encoding.PEM
_CURVES = ("secp256r1", "secp384r1")
_HOST = re.compile(r"(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def request(folder: Path, name: str) -> list[str]:
    """Make a site's own key in `folder`, and a request for the authority. Says what was done."""
    _check_name(name)
    if (folder / CERTIFICATE).exists() or (folder / "ca").exists():
        raise InputError(f"{folder} holds certificates already. Choose a new folder for a new key.")
    try:
        key = _read_key(folder / KEY) if (folder / KEY).exists() else _new_key(folder / KEY)
        asked = x509.CertificateSigningRequestBuilder(_subject(CLIENT, name))
        _write(folder / REQUEST, asked.sign(key, hashes.SHA256()).public_bytes(_PEM))
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return [
        f"{folder / KEY}: the key of client {name}, which stays here",
        f"{folder / REQUEST}: send this to the authority. Its key is {_digest(key.public_key())}",
    ]


def update(
    root: Path,
    clients: Sequence[str] = (),
    hosts: Sequence[str] = (),
    revoke: Sequence[str] = (),
    requests: Sequence[Path] = (),
) -> list[str]:
    """Bring the certificates in `root` up to what is asked, and renew those near their end.

    Returns what was done.
    """
    requested = [_read_request(path) for path in requests]
    for name in clients:
        _check_name(name)
    addresses = [_address(host) for host in (*LOOPBACK, *hosts)]
    try:
        if not (root / "ca" / KEY).exists():
            if revoke or any(root.glob(f"**/{CERTIFICATE}")):
                raise InputError(
                    f"{root / 'ca' / KEY} is missing. Certificates can only be added or revoked in "
                    "the folder where they were made."
                )
            (root / "ca").mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(root / "ca" / ".lock"):
            authority = _Authority(root)
            authority.revoke(revoke)
            authority.certify_server(addresses)
            for name, key in requested:
                authority.certify_key(name, key)
            for name in clients:
                authority.certify_client(name)
            authority.renew_clients()
            return authority.done
    except OSError as error:
        raise InputError(f"cannot write {error.filename or root}: {error.strerror}") from None


class _Authority:
    """Issues and revokes certificates. `ca/issued/` keeps each client's, for revoking it later."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.home = root / "ca"
        self.done: list[str] = []
        self._former: bytes | None = None
        """The authority's certificate from before this renewal of it, if there is one."""
        if not (self.home / AUTHORITY).exists():
            self._create()
        self.key = _read_key(self.home / KEY)
        self.certificate = read_certificate(self.home / AUTHORITY)
        validity.check_begun(str(self.home / AUTHORITY), self.certificate)
        if validity.is_near(self.certificate.not_valid_after_utc):
            self._renew_itself()
        listed = self.home / REVOKED
        self.revoked = read_revoked(listed, self.certificate) if listed.exists() else set()

    def certify_server(self, addresses: list[x509.GeneralName]) -> None:
        folder = self.root / SERVER
        old = read_certificate(folder / CERTIFICATE) if (folder / CERTIFICATE).exists() else None
        known = []
        if old:
            known = list(old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
        every = list(dict.fromkeys([*known, *addresses]))
        if old and every == known:
            self._renew(folder, old, known)
        else:
            self._issue(folder, SERVER, SERVER, every)
            self.done.append(f"{folder}: the server, as {', '.join(str(a.value) for a in every)}")

    def certify_client(self, name: str) -> None:
        folder = self.root / "clients" / name
        if not (folder / CERTIFICATE).exists():
            self._issue(folder, CLIENT, name, [])
            self.done.append(f"{folder}: client {name}")
            return
        certificate = read_certificate(folder / CERTIFICATE)
        if (other := holder(certificate)[1]) != name:  # `A` and `a` are one folder on macOS
            raise InputError(
                f"{folder} holds the certificate of '{other}'. Move that folder away to make one "
                f"for '{name}'."
            )
        if certificate.serial_number in self.revoked:
            self.done.append(f"{folder}: still revoked. For a new key, delete this folder first.")

    def certify_key(self, name: str, key: ec.EllipticCurvePublicKey) -> None:
        folder = self.root / "clients" / name
        if (folder / CERTIFICATE).exists():
            old = read_certificate(folder / CERTIFICATE)
            same = old.public_key() == key
            revoked = old.serial_number in self.revoked
            if same and revoked:
                raise InputError(f"this key of client {name} is revoked. Its site needs a new one.")
            if same:
                return
            if not revoked:
                raise InputError(
                    f"{folder} holds a valid certificate for another key. To replace it, add "
                    "--revoke with that client's name."
                )
            (folder / KEY).unlink(missing_ok=True)
        self._issue(folder, CLIENT, name, [], key)
        self.done.append(
            f"{folder}: client {name}, for the key {_digest(key)}. Send {CERTIFICATE} and "
            f"{AUTHORITY} back to its site."
        )

    def renew_clients(self) -> None:
        """A client's folder may have been moved to its site, so the record says who there is."""
        valid = (issued for issued in self._issued() if issued.serial_number not in self.revoked)
        by_end = sorted(valid, key=lambda certificate: certificate.not_valid_after_utc)
        latest = {holder(certificate)[1]: certificate for certificate in by_end}
        for name, recorded in sorted(latest.items()):
            folder = self.root / "clients" / name
            file = folder / CERTIFICATE
            certificate = read_certificate(file) if file.exists() else recorded
            if certificate.serial_number not in self.revoked:
                self._renew(folder, certificate, [])

    def revoke(self, names: Sequence[str]) -> None:
        issued: dict[str, set[int]] = {}
        for certificate in self._issued():
            issued.setdefault(holder(certificate)[1], set()).add(certificate.serial_number)
        for name in names:
            if name not in issued:
                raise InputError(f"there is no client '{name}' to revoke. {suggest(name, issued)}")
            self.revoked |= issued[name]
            self.done.append(f"{self.root / SERVER / REVOKED}: client {name} is revoked")
        if names or not (self.home / REVOKED).exists():
            _write(self.home / REVOKED, self._revocation_list())
        listed = x509.load_pem_x509_crl(read_file(self.home / REVOKED))
        if listed.next_update_utc and validity.is_near(listed.next_update_utc):
            _write(self.home / REVOKED, self._revocation_list())
            self.done.append(f"{self.root / SERVER / REVOKED}: renewed")
        _write(self.root / SERVER / REVOKED, read_file(self.home / REVOKED))

    def _issued(self) -> Iterator[x509.Certificate]:
        return map(read_certificate, self.home.glob("issued/*.pem"))

    def _renew(self, folder: Path, old: x509.Certificate, hosts: list[x509.GeneralName]) -> None:
        """Bring a party's certificate and its copy of the authority's up to date."""
        role, name = holder(old)
        key = old.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        authority = self.certificate.public_bytes(_PEM)
        # A folder that has been moved away is made again when its copy there needs replacing.
        had = read_file(folder / AUTHORITY) if (folder / AUTHORITY).exists() else self._former
        if validity.is_near(old.not_valid_after_utc):
            self._issue(folder, role, name, hosts, key, since=old.not_valid_before_utc)
        elif had not in (None, authority):
            _write(folder / AUTHORITY, authority)
            _write(folder / CERTIFICATE, old.public_bytes(_PEM))
        else:
            return
        party = "the server" if role == SERVER else f"client {name}"
        self.done.append(
            f"{folder}: renewed. Send {CERTIFICATE} and {AUTHORITY} to {party}, whose key stays."
        )

    def _renew_itself(self) -> None:
        old = self.certificate
        self._former = old.public_bytes(_PEM)
        self._sign_itself(self.key, old.subject, since=old.not_valid_before_utc)
        self.certificate = read_certificate(self.home / AUTHORITY)
        end = self.certificate.not_valid_after_utc
        self.done.append(f"{self.home}: the authority is renewed until {end:%Y-%m-%d}")

    def _revocation_list(self) -> bytes:
        now = validity.now()
        entries = [x509.RevokedCertificateBuilder(n, now).build() for n in sorted(self.revoked)]
        builder = x509.CertificateRevocationListBuilder(
            self.certificate.subject, now - SKEW, now + LIFETIME, revoked_certificates=entries
        )
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM)

    def _create(self) -> None:
        subject = _subject("authority", f"fedcl {os.urandom(8).hex()}")
        self._sign_itself(_new_key(self.home / KEY), subject)
        self.done.append(f"{self.home}: the authority. Its key is needed for this command alone.")

    def _sign_itself(
        self, key: ec.EllipticCurvePrivateKey, subject: x509.Name, since: datetime | None = None
    ) -> None:
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        draft = _draft(subject, subject, key.public_key(), since)
        draft = draft.add_extension(usage, critical=True)
        draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        _write(self.home / AUTHORITY, draft.sign(key, hashes.SHA256()).public_bytes(_PEM))

    def _issue(
        self,
        folder: Path,
        role: str,
        name: str,
        hosts: list[x509.GeneralName],
        key: ec.EllipticCurvePublicKey | None = None,
        *,
        since: datetime | None = None,
    ) -> None:
        # Only the server may serve. It may also dial, which is how it checks its own health.
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        again = role == SERVER and (folder / KEY).exists()
        key = key or (_read_key(folder / KEY) if again else _new_key(folder / KEY)).public_key()
        draft = _draft(_subject(role, name), self.certificate.subject, key, since)
        if role == SERVER:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            draft = draft.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            draft.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
        )
        text = certificate.public_bytes(_PEM)
        if role == CLIENT:
            _write(self.home / "issued" / f"{certificate.serial_number:x}.pem", text)
        _write(folder / AUTHORITY, self.certificate.public_bytes(_PEM))
        _write(folder / CERTIFICATE, text)  # last, because it marks the folder as complete


def _draft(
    subject: x509.Name, issuer: x509.Name, public: ec.EllipticCurvePublicKey, since: datetime | None
) -> x509.CertificateBuilder:
    """A renewed certificate is valid `since` the old one was, so a slow clock still accepts it."""
    now = validity.now()
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=public,
        serial_number=x509.random_serial_number(),
        not_valid_before=since or now - SKEW,
        not_valid_after=now + LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _read_request(path: Path) -> tuple[str, ec.EllipticCurvePublicKey]:
    """Only the name and the key are taken, so a request cannot ask to be a server or a CA."""
    data = read_file(path)
    try:
        asked = x509.load_pem_x509_csr(data)
        key = asked.public_key()
        signed = asked.is_signature_valid
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path} is not a request for a certificate") from None
    if not (signed and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES):
        raise InputError(f"{path} is not signed by its own key, of the curve P-256 or P-384")
    _check_name(name := holder(asked)[1])
    return name, key


def _digest(key: ec.EllipticCurvePublicKey) -> str:
    return f"SHA-256 {key_digest(key)}"


def _subject(role: str, name: str) -> x509.Name:
    unit = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role)
    return x509.Name([unit, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _check_name(name: str) -> None:
    usable = name.isprintable() and 0 < len(name.encode()) <= 64 and name == name.strip()
    if not usable or name.startswith(".") or {"/", "\\"} & set(name):
        raise InputError(
            f"{name!r} cannot name a client. Use up to 64 bytes of text, with no slash, no leading "
            "dot and no space at either end."
        )


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not _HOST.fullmatch(host.lower()):
            raise InputError(
                f"--host takes a host name or an IP address without a port, not {host!r}"
            ) from None
        return x509.DNSName(host.lower())


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    text = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    _write(path, text, private=True)
    return key


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    data = read_file(path)
    try:
        key = serialization.load_pem_private_key(data, None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not a key that `fedcl certs` made")
    return key


def _write(path: Path, data: bytes, private: bool = False) -> None:
    """Whole or not at all, and a key is never readable by others on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    draft.unlink(missing_ok=True)
    mode = 0o600 if private else 0o644
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if private:
            deny_others(draft)
        file.write(data)
    draft.replace(path)
