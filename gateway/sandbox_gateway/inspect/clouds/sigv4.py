"""Signs a request as it will leave, with botocore, in place of whatever the command signed."""

import hashlib
import re
from urllib.parse import quote, unquote, unquote_to_bytes

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.off_loop import in_thread
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.sealed import Cloud

_HASH = b"x-amz-content-sha256"
_OWN_HEADERS = {b"authorization", b"x-amz-date", b"x-amz-security-token", b"date", _HASH}
_OWN_HEADERS |= {b"x-amz-region-set", b"x-amz-s3session-token"}
_OWN_PARAMETERS = re.compile(
    r"x-amz-(algorithm|credential|date|expires|signedheaders|signature|security-token|region-set)"
    r"|awsaccesskeyid|signature|securitytoken",
    re.IGNORECASE,
)
# S3 checks the body against these itself, so an upload of any size passes unread.
_STATED = re.compile(rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_NAMES_AN_OBJECT = re.compile(r"x.amz.(copy|rename).source", re.IGNORECASE)
_ON_LOOP = 256 << 10


class _S3Auth(SigV4Auth):  # type: ignore[misc]
    """botocore's own class for S3 would hash the body again, which is not at hand."""

    def canonical_request(self, request: AWSRequest) -> str:
        method, _, rest = super().canonical_request(request).split("\n", 2)
        return f"{method}\n{request.context['path']}\n{rest}"  # S3 takes the path as it is.


class Signature:
    """It would let its holder repeat the request, and AWS quotes it in errors, so it is masked."""

    def __init__(self, value: bytes) -> None:
        self._value, self._kept = value, b""

    def mask(self, data: bytes) -> bytes:
        return data.replace(self._value, b"*" * len(self._value))

    def feed(self, data: bytes) -> bytes:
        data = self.mask(self._kept + data)
        tail = data[-len(self._value) :]
        cut = len(data) - len(tail) + len(tail.rstrip(b"0123456789abcdef"))
        self._kept = data[cut:]
        return data[:cut]

    def end(self) -> bytes:
        kept, self._kept = self._kept, b""
        return kept


async def sign(request: Request, body: Body, host: bytes, cloud: Cloud, key: bytes) -> Signature:
    """Nothing may change the request after this. `host` is the Host field that will be sent."""
    pairs = [pair for pair in request.query.split("&") if pair]
    names = [unquote(pair.partition("=")[0]) for pair in pairs]
    for name in (*names, *(name.decode("latin-1") for name, _ in request.headers)):
        if _NAMES_AN_OBJECT.fullmatch(name):
            raise Refusal(f"{name} names an object that no rule has judged; download and upload it")
    pairs = [pair for pair, n in zip(pairs, names, strict=True) if not _OWN_PARAMETERS.fullmatch(n)]
    request.query = "&".join(pairs)
    is_s3 = cloud.service.startswith("s3")
    digest = await _digest(request.header(_HASH) if is_s3 else None, body)
    request.headers[:] = [field for field in request.headers if field[0] not in _OWN_HEADERS]
    request.headers.append((_HASH, digest))

    signed = {"host": host.decode("latin-1")}
    for field, value in request.headers:
        if field.startswith(b"x-amz") or field in (b"content-type", b"content-md5"):
            name, text = field.decode(), value.decode(errors="replace")
            signed[name] = f"{signed[name]},{text}" if name in signed else text
    query = "&".join("=".join(map(_encoded, pair.split("=", 1))) for pair in pairs)
    method = "GET" if request.method == "WS" else request.method
    draft = AWSRequest(method, f"{request.url}?{query}", signed)
    draft.context["path"] = request.path
    signer = _S3Auth if is_s3 else SigV4Auth
    signer(Credentials(*key.decode().split("\n")), cloud.service, cloud.region).add_auth(draft)
    for name in ("x-amz-date", "x-amz-security-token", "authorization"):
        if name in draft.headers:
            request.headers.append((name.encode(), draft.headers[name].encode()))
    return Signature(draft.headers["authorization"].rpartition("=")[2].encode())


async def _digest(stated: bytes | None, body: Body) -> bytes:
    if stated and _STATED.fullmatch(stated):
        return stated
    if stated:
        reason = "the client signs each chunk with its placeholder; turn its chunked signing off"
        raise Refusal(reason, 400, violation=False)
    data = await body.whole()
    found = hashlib.sha256(data) if len(data) <= _ON_LOOP else await in_thread(hashlib.sha256, data)
    return found.hexdigest().encode()


def _encoded(text: str) -> str:
    return quote(unquote_to_bytes(text.replace("+", " ")), safe="")
