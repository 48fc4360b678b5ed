"""Key agreement, signatures, masks, and the sharing and encryption of secrets."""

import hashlib
import secrets
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

KEY = 32
"""The bytes of a secret, of a share of one, of a public key and of a digest."""
TAG = 16
"""The bytes that encryption adds."""
SIGNATURE = 64
"""The bytes of a signature."""
_HALF = KEY // 2
_NONCE = bytes(12)  # Each key encrypts one message.


def digest(*parts: bytes | str | int) -> bytes:
    """A hash of these parts, which no other sequence of parts has."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(
            hashlib.sha256(part if isinstance(part, bytes) else f"{part}".encode()).digest()
        )
    return whole.digest()


def new_secret() -> bytes:
    """A seed or a private key, from the operating system."""
    return secrets.token_bytes(KEY)


def public_key(secret: bytes) -> bytes:
    """The X25519 public key of a secret."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, public: bytes) -> bytes:
    """The secret that two parties have in common. Raises ValueError for an unsafe public key."""
    private = X25519PrivateKey.from_private_bytes(secret)
    return private.exchange(X25519PublicKey.from_public_bytes(public))


def verifying_key(secret: bytes) -> bytes:
    """The Ed25519 public key of a secret."""
    return Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def sign(secret: bytes, statement: bytes) -> bytes:
    """An Ed25519 signature."""
    return Ed25519PrivateKey.from_private_bytes(secret).sign(statement)


@lru_cache(maxsize=256)  # The clients of a simulation all check the same signatures.
def is_signed(public: bytes, statement: bytes, signature: bytes) -> bool:
    """Whether the holder of this `verifying_key` has signed the statement."""
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, statement)
    except InvalidSignature:
        return False
    return True


def derive(secret: bytes, *purpose: bytes | str | int) -> bytes:
    """A 256-bit key that serves this one purpose."""
    return HKDF(hashes.SHA256(), KEY, salt=None, info=digest(*purpose)).derive(secret)


def encrypt(key: bytes, text: bytes) -> bytes:
    """AES-GCM, under a key that was derived for this message alone."""
    return AESGCM(key).encrypt(_NONCE, text, None)


def decrypt(key: bytes, ciphertext: bytes) -> bytes:
    """What `encrypt` was given. Raises ValueError if the key is another or the text was changed."""
    try:
        return AESGCM(key).decrypt(_NONCE, ciphertext, None)
    except InvalidTag:
        raise ValueError("a site's shares cannot be decrypted") from None


def split(secret: bytes, needed: int, holders: int) -> list[bytes]:
    """A share for each holder. Any `needed` shares give the secret, and fewer say nothing of it."""
    halves = (
        Shamir.split(needed, holders, half, ssss=False) for half in (secret[:_HALF], secret[_HALF:])
    )
    return [first + second for (_, first), (_, second) in zip(*halves, strict=True)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The secret behind these shares, which are given by their places in `split`'s list."""
    return b"".join(
        Shamir.combine(
            [(place + 1, share[start : start + _HALF]) for place, share in shares.items()],
            ssss=False,
        )
        for start in (0, _HALF)
    )


class Vector:
    """Unsigned words that wrap around when added: `wide` ones of 64 bits, then ones of 32."""

    def __init__(self, data: bytes | int, wide: int = 0) -> None:
        """`data` is the words as little-endian bytes, or a number of bytes that are all 0."""
        self.data = bytearray(data)
        self.wide: NDArray[np.uint64] = np.frombuffer(self.data, "<u8", wide)
        self.narrow: NDArray[np.uint32] = np.frombuffer(self.data, "<u4", offset=8 * wide)

    def add(self, data: bytes, sign: int = 1) -> None:
        """Add the words of another vector of this form, or subtract them if `sign` is negative."""
        step = np.add if sign > 0 else np.subtract
        step(self.wide, np.frombuffer(data, "<u8", len(self.wide)), out=self.wide)
        step(self.narrow, np.frombuffer(data, "<u4", offset=self.wide.nbytes), out=self.narrow)

    def add_own_mask(self, seed: bytes, context: bytes, client: int, sign: int = 1) -> None:
        """Add the mask that a client draws from its seed."""
        self._add_stream(derive(seed, "own mask", context, client), sign)

    def add_pairwise_masks(
        self, secret: bytes, context: bytes, client: int, peers: Mapping[int, bytes]
    ) -> None:
        """Add a client's mask for each peer, given by its public key, who adds the opposite."""
        for peer, public in peers.items():
            key = derive(agree(secret, public), "pairwise mask", context, *sorted((client, peer)))
            self._add_stream(key, client - peer)

    def _add_stream(self, key: bytes, sign: int) -> None:
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self.add(stream.update(bytes(len(self.data))), sign)
