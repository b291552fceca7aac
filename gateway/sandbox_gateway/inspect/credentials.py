"""`network.credentials`: within a scope, the command's own go and the real one comes."""

import base64
import re
from collections.abc import Sequence
from urllib.parse import unquote_plus

from sandbox_gateway.http.messages import Request
from sandbox_gateway.inspect.environment import PLACEHOLDER, placeholder
from sandbox_policy.sealed import Credential

_HEADERS = {b"authorization", b"cookie", b"x-api-key", b"api-key", b"apikey", b"x-goog-api-key"}
_HEADERS |= {b"private-token", b"job-token", b"deploy-token", b"x-auth-token", b"x-access-token"}
_PARAMETERS = {"access_token", "oauth_token", "private_token", "job_token", "api_key", "apikey"}
_AS_CGI = bytes.maketrans(b"_.", b"--")
# What the real key is sent beside, where the placeholder came as the user's name.
_NO_PASSWORD = (b"", b"x-oauth-basic", b"X")


def drop_own(request: Request, credentials: Sequence[Credential]) -> None:
    """Otherwise the command could send data to an account of its own on the same service.

    If all the credentials in scope, a ceiling's too, have `pass-own`, only placeholders go.
    """
    passes = all(credential.pass_own for credential in credentials)
    names = _HEADERS | {credential.header.lower().encode() for credential in credentials}
    # Servers that pass headers as variables read `_` as `-`, and PHP a dot too.
    names = {name.translate(_AS_CGI) for name in names}
    request.headers[:] = [
        (name, value)
        for name, value in request.headers
        if name.translate(_AS_CGI) not in names or (passes and is_own(value))
    ]
    request.query = "&".join(
        pair
        for pair in request.query.split("&")
        if (passes and is_own(pair.encode()))
        or not _PARAMETERS.intersection(
            unquote_plus(part.partition("=")[0]).lower() for part in pair.split(";")
        )
    )


def is_own(sent: bytes) -> bool:
    """Whether a value is of the command's own making, and not a placeholder."""
    return bool(sent) and not any(PLACEHOLDER.encode() in part for part in (sent, *_basic(sent)))


def carries(sent: bytes, variable: str) -> bool:
    """Whether a header's value has this variable's placeholder."""
    stand_in = placeholder(variable).encode()
    return stand_in in (sent.rpartition(b" ")[2], *_basic(sent))


def header_value(credential: Credential, sent: bytes, secret: bytes) -> bytes:
    """The real header, in the style in which the client `sent` the placeholder, if it did."""
    stand_in = placeholder(credential.env).encode()
    if credential.user is not None:
        return _encode(credential.user.encode(), secret)
    if pair := _basic(sent):
        user, password = pair
        if password == stand_in:
            return _encode(user, secret)
        if user == stand_in and password in _NO_PASSWORD:
            return _encode(secret, password)
    if match := re.fullmatch(rb"([A-Za-z-]{1,20} )?" + re.escape(stand_in), sent):
        return (match[1] or b"") + secret
    return b"Bearer " + secret if credential.header.lower() == "authorization" else secret


def _basic(value: bytes) -> tuple[bytes, ...]:
    scheme, _, text = value.partition(b" ")
    if scheme.lower() != b"basic":
        return ()
    try:
        user, _, password = base64.b64decode(text.strip(), validate=True).partition(b":")
    except ValueError:
        return ()
    return user, password


def _encode(user: bytes, password: bytes) -> bytes:
    return b"Basic " + base64.b64encode(user + b":" + password)
