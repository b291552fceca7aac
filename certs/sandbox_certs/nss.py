"""A root as an NSS database, the only store that Chromium's headless shell reads.

`certutil` writes the same, but few hosts have it, and a run cannot wait for it.
"""

import contextlib
import hashlib
import sqlite3

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

_TRUST_OBJECT, _TRUSTED_CA, _MUST_VERIFY = (bytes.fromhex(f"ce53435{n}") for n in "323")


def nss_database(ca: x509.Certificate) -> bytes:
    """The bytes of `cert9.db`: a PKCS #11 object in each row, and a column for each attribute."""
    der = ca.public_bytes(Encoding.DER)
    serial = ca.serial_number.to_bytes(ca.serial_number.bit_length() // 8 + 1)
    common = {
        "a1": b"\1",  # CKA_TOKEN
        "a2": b"\0",  # CKA_PRIVATE
        "a3": b"sandbox-gateway",  # CKA_LABEL
        "a81": ca.issuer.public_bytes(),  # CKA_ISSUER
        "a82": bytes([2, len(serial)]) + serial,  # CKA_SERIAL_NUMBER, in DER
    }
    certificate = {
        "a0": (1).to_bytes(4),  # CKA_CLASS
        "a11": der,  # CKA_VALUE
        "a80": bytes(4),  # CKA_CERTIFICATE_TYPE
        "a101": ca.subject.public_bytes(),  # CKA_SUBJECT
        "a102": hashlib.sha256(der).digest(),  # CKA_ID
    }
    trust = {
        "a0": _TRUST_OBJECT,
        "ace536358": _TRUSTED_CA,  # CKA_TRUST_SERVER_AUTH
        **dict.fromkeys(("ace536359", "ace53635a", "ace53635b"), _MUST_VERIFY),  # Other uses.
        "ace536360": b"\0",  # CKA_TRUST_STEP_UP_APPROVED
        "ace5363b4": hashlib.sha1(der, usedforsecurity=False).digest(),  # CKA_CERT_SHA1_HASH
    }
    columns = ",".join(common | certificate | trust)
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute("PRAGMA page_size = 2048")
        database.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY, {columns})")
        for number, attributes in enumerate((certificate, trust), 1):
            row = {"id": number, **common, **attributes}
            marks = ",".join("?" * len(row))
            insert = f"INSERT INTO nssPublic ({','.join(row)}) VALUES ({marks})"
            database.execute(insert, list(row.values()))
        return database.serialize()
