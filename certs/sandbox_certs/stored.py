"""A CA that is kept in a folder. An embedded gateway has none, and does not import this."""

import fcntl
import os
import stat
from collections.abc import Callable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from sandbox_policy.errors import PolicyError

# PEM readers skip text before the first block, so the key file can carry the folder's version.
_VERSION_PREFIX = b"sandbox-gateway CA, version "
_VERSION = b"1"
KEY_HEADER = _VERSION_PREFIX + _VERSION + b"\n"
_MAX_FILE = 1 << 20

_Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def load_or_create(
    key_path: str, cert_path: str, new: Callable[[], tuple[bytes, bytes]]
) -> tuple[x509.Certificate, _Key]:
    """`new` gives the contents of the two files, if neither exists."""
    os.makedirs(directory := os.path.dirname(key_path), 0o700, exist_ok=True)
    lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Gateways that start together must agree on one.
        if not any(map(os.path.lexists, (key_path, cert_path))):
            key, certificate = new()
            _write(key_path, key, 0o600)
            _write(cert_path, certificate, 0o644)
        return _load(key_path, cert_path)
    finally:
        os.close(lock)


def read_pem(path: str, fix: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE:
            raise PolicyError(f"this is not a file of at most {_MAX_FILE >> 20} MiB", fix, path)
        with open(path, "rb") as file:
            return file.read(_MAX_FILE)
    except OSError as error:
        raise PolicyError(f"cannot read the CA: {error.strerror}", fix, path) from None


def _load(key_path: str, cert_path: str) -> tuple[x509.Certificate, _Key]:
    key_name, cert_name = map(os.path.basename, (key_path, cert_path))
    fix = f"restore {cert_name} and {key_name}, or name an empty folder to get a new CA"
    key_pem, cert_pem = read_pem(key_path, fix), read_pem(cert_path, fix)
    if os.stat(key_path).st_mode & 0o006:
        raise PolicyError("every user can reach the CA's key", "chmod 600 it", key_path)
    first = key_pem.partition(b"\n")[0].strip()
    if first.startswith(_VERSION_PREFIX) and first != _VERSION_PREFIX + _VERSION:
        raise PolicyError("another release wrote this CA", "upgrade sandbox-gateway", key_path)
    try:
        key = serialization.load_pem_private_key(key_pem, None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, _Key):
        raise PolicyError("this is not an unencrypted EC or RSA key in PEM", fix, key_path)
    try:
        certificate = x509.load_pem_x509_certificate(cert_pem)
        is_ca = certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    except (ValueError, x509.ExtensionNotFound):
        is_ca = False
    if not is_ca:
        raise PolicyError("this is not a CA certificate in PEM", fix, cert_path)
    if certificate.public_key() != key.public_key():
        raise PolicyError(f"this certificate does not belong to {key_name}", fix, cert_path)
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise PolicyError("this CA has expired", fix, cert_path)
    return certificate, key


def _write(path: str, data: bytes, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
