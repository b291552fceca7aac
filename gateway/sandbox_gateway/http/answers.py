"""The replies that the gateway writes itself."""

import json
from urllib.parse import quote

from sandbox_gateway.http.framing import Reply, is_git
from sandbox_gateway.http.messages import Failure, Headers, Refusal
from sandbox_gateway.link.events import Event

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_MODEL_STATUS = {403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}
_FINAL = "Retrying cannot help: the policy is fixed for the life of this sandbox."
_GRPC_STATUS = {403: b"7", 413: b"8", 429: b"8", 431: b"8"}  # Anything else is UNAVAILABLE.


def would_allow() -> Reply:
    return Reply(200, [(b"sandbox-gateway", b"would-allow"), (b"content-length", b"0")], 0)


def answer(refusal: Refusal, event: Event, asked: Headers) -> tuple[Reply, bytes]:
    """The reply to a refused request that had the fields `asked`, told so that its tool shows it.

    Many tools hide an error's body, so the reason is also in the status line and in a field.
    """
    failed = isinstance(refusal, Failure)
    what = " ".join(filter(None, (event.get("method"), event.get("url")))) or "this request"
    verb = "could not deliver" if failed else "refused"
    message = f"sandbox-gateway {verb} {what}: {refusal.reason}."
    retry = failed or refusal.status in (429, 503)
    if not retry:
        message += " " + _FINAL
    body = refusal.body or _body(refusal, event, message, retry)
    short = ascii(refusal.reason)[1:-1][:300].encode()
    headers = [
        (b"sandbox-gateway", b"upstream-failed" if failed else b"refused"),
        (b"sandbox-gateway-reason", short.strip()),
        *refusal.headers,
    ]
    kind = b"application/json"
    if dict(asked).get(b"content-type", b"").startswith(b"application/grpc"):
        kind, body = b"application/grpc", b""
        headers.append((b"grpc-status", _GRPC_STATUS.get(refusal.status, b"14")))
        headers.append((b"grpc-message", quote(message[:1000], " :/", errors="replace").encode()))
    elif is_git(asked):
        kind = b"text/plain"  # The only type that git shows.
    usual = [(b"content-type", kind), (b"cache-control", b"no-store")]
    if not retry:
        usual.append((b"x-should-retry", b"false"))
    elif event["domain"] == "inference" and not failed:
        usual.append((b"x-should-retry", b"true"))
    given = {name for name, _ in refusal.headers}
    headers += [field for field in usual if field[0] not in given]
    headers.append((b"content-length", b"%d" % len(body)))
    reply = Reply(refusal.status, headers, len(body))
    reply.note = b" (sandbox-gateway: %b)" % short
    return reply, body


def _body(refusal: Refusal, event: Event, message: str, retry: bool) -> bytes:
    body: dict[str, object] = {"error": message}  # Package managers print it if it is a string.
    if event["domain"] == "inference":  # The model SDKs read this shape, and AWS's the `message`.
        kind = "api_error" if retry else "permission_error"
        status = _MODEL_STATUS.get(refusal.status, "UNAVAILABLE" if retry else "INVALID_ARGUMENT")
        error = {"type": kind, "code": refusal.status, "status": status, "message": message}
        body = {"type": "error", "error": error, "message": message}
    body |= {key: event.get(key) for key in ("method", "url", "hint") if key in event}
    body |= {"reason": refusal.reason, "rule": event.get("rule"), "retry": retry}
    return json.dumps(body).encode() + b"\n"
