"""Sign a chain's closing record with an Ed25519 key, and check such a signature.

The key is read in a process of its own, so that nothing which forks a worker has ever held it.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_pem_public_key

from sandbox_policy.errors import PolicyError

_LARGEST_KEY = 1 << 16
_CANNOT = "cannot sign it: "
_MAKE = "make one with `openssl genpkey -algorithm ed25519 -out audit.key`"
_PUBLISH = "make one with `openssl pkey -in audit.key -pubout -out audit.pub`"

Signer = Callable[[str, Sequence[str]], str]
Checker = Callable[[str, Sequence[str], str], bool]


def signer(path: str) -> Signer:
    """Raises PolicyError now if the key is unusable. The result raises OSError if it is later."""
    argv = [sys.executable, "-I", "-m", __name__, os.path.abspath(path)]

    def sign(last: str, chains: Sequence[str]) -> str:
        done = subprocess.run(argv, input=_statement(last, chains), capture_output=True)
        if done.returncode:
            raise OSError(0, _CANNOT + done.stderr.decode(errors="replace").strip())
        return done.stdout.hex()

    try:
        sign("", ())
    except OSError as error:
        why = str(error.strerror).removeprefix(_CANNOT)
        raise PolicyError(f"this cannot sign the audit log: {why}", _MAKE, path) from None
    return sign


def checker(path: str) -> Checker:
    try:
        key = load_pem_public_key(_read(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise PolicyError("this is no Ed25519 public key in PEM form", _PUBLISH, path)

    def holds(last: str, chains: Sequence[str], signature: str) -> bool:
        try:
            key.verify(bytes.fromhex(signature), _statement(last, chains))
        except (InvalidSignature, ValueError):
            return False
        return True

    return holds


def _statement(last: str, chains: Sequence[str]) -> bytes:
    """`last` is the hash before the closing record, and `chains` are those that it vouches for."""
    return "\n".join(["sandbox-gateway close 1", last, *chains]).encode(errors="replace")


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_LARGEST_KEY)


def _main(path: str) -> None:
    try:
        mode = os.stat(path).st_mode
        key = load_pem_private_key(_read(path), None)
    except OSError as error:
        sys.exit(error.strerror)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        sys.exit("this is no Ed25519 private key in PEM form, without a password")
    if mode & 0o007:
        sys.exit("other users can read the key; chmod 600 it")
    sys.stdout.buffer.write(key.sign(sys.stdin.buffer.read()))


if __name__ == "__main__":
    _main(sys.argv[1])
