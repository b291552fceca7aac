"""The gateway's certificate authority, and the leaves that it shows to clients."""

import functools
import ipaddress
import os
import ssl
import time
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandbox_certs.memfd import memfd_create

CERT_FILE, KEY_FILE = "ca.pem", "ca.key"
ALPN = ("h2", "http/1.1")

_CA_LIFE = timedelta(days=3650)
_LEAF_LIFE = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)
_REISSUE_AFTER = _LEAF_LIFE.total_seconds() / 2
_CACHED_LEAVES = 512  # A client can ask for any number of names.

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


class Authority:
    """Signs a leaf for any host. The extensions satisfy OpenSSL's strict checks (RFC 5280)."""

    def __init__(
        self, certificate: x509.Certificate, key: SigningKey, stored: bool = False
    ) -> None:
        self.certificate, self.stored = certificate, stored
        self.ca_pem = certificate.public_bytes(serialization.Encoding.PEM)
        self._key = key
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._cached = functools.lru_cache(_CACHED_LEAVES)(
            lambda host, alpn, period: self.new_context([host], alpn)
        )

    @classmethod
    def ephemeral(cls) -> Self:
        """A new CA whose key exists only in this process."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name(f"sandbox-gateway CA {os.urandom(4).hex()}")
        certificate = (
            _builder(name, name, key, _CA_LIFE)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(ca=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate, key)

    @classmethod
    def create(cls, directory: str | os.PathLike[str]) -> Self:
        """The CA in `directory`, made first if there is none. An existing one is only read."""
        from sandbox_certs.stored import load_or_create  # noqa: PLC0415

        def new() -> tuple[bytes, bytes]:
            made = cls.ephemeral()
            return made.key_file(), made.ca_pem

        key_path, cert_path = (os.path.join(directory, name) for name in (KEY_FILE, CERT_FILE))
        return cls(*load_or_create(key_path, cert_path, new), stored=True)

    @classmethod
    def from_pem(cls, ca_pem: bytes, key_file: bytes) -> Self:
        key = serialization.load_pem_private_key(key_file, None)
        assert isinstance(key, SigningKey)
        return cls(x509.load_pem_x509_certificate(ca_pem), key)

    def key_file(self) -> bytes:
        """The contents of `ca.key`."""
        from sandbox_certs.stored import KEY_HEADER  # noqa: PLC0415

        return KEY_HEADER + _key_pem(self._key)

    def context_for(self, host: str, alpn: tuple[str, ...] = ALPN) -> ssl.SSLContext:
        """A cached server context with a leaf for `host`, a canonical name or an IP address."""
        return self._cached(host, alpn, time.time() // _REISSUE_AFTER)

    def new_context(
        self, hosts: list[str], alpn: tuple[str, ...] = ALPN, lasting: bool = False
    ) -> ssl.SSLContext:
        """A server context that is the caller's own to change. `lasting`: it is never renewed."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 1
        context.set_alpn_protocols(alpn)
        life = _CA_LIFE if lasting else _LEAF_LIFE
        leaf = self._sign(hosts, self._leaf_key, ExtendedKeyUsageOID.SERVER_AUTH, life)
        # `ssl` loads keys only from a path, and this one must never touch a disk.
        with open(memfd_create("leaf"), "wb", buffering=0) as file:
            file.write(leaf + _key_pem(self._leaf_key))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def issue(
        self, hosts: list[str], *, client: bool = False, life: timedelta = _LEAF_LIFE
    ) -> tuple[bytes, bytes]:
        """A certificate and a key of its own, in PEM. The first host is its common name."""
        key = ec.generate_private_key(ec.SECP256R1())
        use = ExtendedKeyUsageOID.CLIENT_AUTH if client else ExtendedKeyUsageOID.SERVER_AUTH
        return self._sign(hosts, key, use, life), _key_pem(key)

    def _sign(
        self, hosts: list[str], key: SigningKey, use: x509.ObjectIdentifier, life: timedelta
    ) -> bytes:
        try:
            own = self.certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
            issuer_id = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own.value)
        except x509.ExtensionNotFound:
            issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            _builder(_name(hosts[0][:64]), self.certificate.subject, key, life)
            .add_extension(x509.SubjectAlternativeName(map(_alt_name, hosts)), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(ca=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(issuer_id, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )


def _builder(
    subject: x509.Name, issuer: x509.Name, key: SigningKey, life: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alt_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_usage(*, ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=ca,
        crl_sign=ca,
        encipher_only=False,
        decipher_only=False,
    )


def _key_pem(key: SigningKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
