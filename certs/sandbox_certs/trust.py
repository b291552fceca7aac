"""The files and variables that make each kind of client in a sandbox trust the gateway's CA."""

import base64
import contextlib
import hashlib
import json
import re
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

_BUNDLE = "ssl/certs/ca-certificates.crt"
_OWN = "ssl/certs/sandbox-gateway.pem"
_JAVA = "ssl/certs/java/cacerts"

# Where builds for Debian, Alpine, Red Hat and SUSE look when no variable tells them.
_BUNDLES = (_BUNDLE, "ssl/cert.pem", "pki/tls/certs/ca-bundle.crt", "ssl/ca-bundle.pem")
_CHROMIUMS = ("chromium", "opt/chrome", "opt/chrome_for_testing", "opt/edge")
_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, Python, httpx, Go, uv, Ruby
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
)


def trust_env(etc: str = "/etc", java_options: str = "") -> dict[str, str]:
    return {
        **dict.fromkeys(_VARIABLES, f"{etc}/{_BUNDLE}"),
        "NODE_EXTRA_CA_CERTS": f"{etc}/{_OWN}",
        # Only a distribution's Java reads /etc; the others carry a store of their own.
        "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={etc}/{_JAVA} {java_options}".strip(),
    }


def trust_files(ca: x509.Certificate, etc: str = "/etc", public: bool = False) -> dict[str, bytes]:
    """Contents by path.

    Every certificate that a sandbox sees is the gateway's, so one root is enough, and loads in a
    fraction of the time. `public` adds the host's roots to the bundles, for TLS in a tunnel.
    """
    pem, der = map(ca.public_bytes, (serialization.Encoding.PEM, serialization.Encoding.DER))
    files = dict.fromkeys(_BUNDLES, pem + (_host_roots() if public else b""))
    files[_OWN] = files[f"ssl/certs/{_subject_hash(ca)}.0"] = pem
    files[_JAVA] = pkcs12.serialize_java_truststore(
        [pkcs12.PKCS12Certificate(ca, b"sandbox-gateway")], serialization.NoEncryption()
    )
    chromium = {"CACertificates": [base64.b64encode(der).decode()], "QuicAllowed": False}
    for name in _CHROMIUMS:
        files[f"{name}/policies/managed/sandbox-gateway.json"] = json.dumps(chromium).encode()
    with contextlib.suppress(ImportError):  # Python can be built without sqlite3.
        from sandbox_certs.nss import nss_database  # noqa: PLC0415

        files["pki/nssdb/cert9.db"] = nss_database(ca)  # A run copies it to ~/.pki/nssdb.
    return {f"{etc}/{path}": data for path, data in files.items()}


def _host_roots() -> bytes:
    path = ssl.get_default_verify_paths().cafile
    with open(path or "/dev/null", "rb") as file:
        text = file.read()
    # Only the certificates: some people keep a client key in the same file.
    found = re.findall(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
    return b"".join(root + b"\n" for root in found)


def _subject_hash(ca: x509.Certificate) -> str:
    """The name under which OpenSSL looks in a folder of roots (X509_NAME_hash).

    It is the SHA-1 of the subject's parts, as lower-case UTF-8 with spaces folded.
    """
    canonical = b""
    for part in ca.subject.rdns:
        folded = x509.RelativeDistinguishedName(
            x509.NameAttribute(
                item.oid,
                b" ".join(str(item.value).encode().lower().split()).decode(),
                x509.name._ASN1Type.UTF8String,
            )
            for item in part
        )
        der = x509.Name([folded]).public_bytes()
        canonical += der[2 + (der[1] & 0x7F if der[1] & 0x80 else 0) :]  # Less the outer header.
    return hashlib.sha1(canonical, usedforsecurity=False).digest()[3::-1].hex()
