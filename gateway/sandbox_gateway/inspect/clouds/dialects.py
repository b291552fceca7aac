"""Which plain API a cloud's call speaks, and the bodies that must be restated first. No I/O."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import pinning
from sandbox_gateway.inspect.clouds import converse
from sandbox_gateway.inspect.cost import Bulk, Stored, bulk_of
from sandbox_gateway.inspect.document import parse, quote
from sandbox_policy.sealed import Api, Backend

_MODEL = {
    "bedrock": re.compile(r"/model/([^/]+)/[^/]+$"),
    "vertex": re.compile(r"/models/([^/:]+):\w+$"),
    "azure": re.compile(r"/openai/deployments/([^/]+)/"),
}
_CLAUDE = re.compile(r"([a-z-]+\.)?anthropic\.")
_BLOB = re.compile(rb'"bytes": ?"[A-Za-z0-9+/]{8192,}')


class Dialect(NamedTuple):
    api: Api
    endpoint: str | None
    model: str | None  # That which the path picks.


def dialect(backend: Backend, endpoint: str | None, path: str) -> Dialect:
    match = _MODEL[backend.api].search(path)
    model = unquote(match[1]) if match else None
    if backend.api == "bedrock":
        is_call = endpoint in ("invoke", "converse")
        return Dialect("anthropic", "messages" if is_call else endpoint, model)
    if backend.api == "azure":
        is_claude = path.startswith(f"{backend.path}/anthropic/")
        return Dialect("anthropic" if is_claude else "openai", endpoint, model)
    if "/publishers/anthropic/" not in path:
        return Dialect("gemini", endpoint, model)
    if model == "count-tokens":
        return Dialect("anthropic", "count", None)
    return Dialect("anthropic", endpoint, model)


def check_bedrock_model(backends: Sequence[Backend], endpoint: str | None, model: str) -> None:
    is_arn = model.lower().startswith("arn:")
    if is_arn and not all(model in backend.models for backend in backends):
        raise Refusal(
            f"the ARN {quote(model)} may stand for any model, so `models` must list it in full",
            event={"rule": "inference.backends.models", "model": model[:256]},
        )
    if endpoint == "invoke" and not (is_arn or _CLAUDE.match(model)):
        raise Refusal(
            f"InvokeModel is checked only for Claude; call {quote(model)} through Converse",
            event={"model": model[:256]},
        )


def read_bedrock(
    backends: Sequence[Backend], endpoint: str, model: str, data: bytes, own: Mapping[str, Stored]
) -> pinning.Reading:
    """For Converse, a count of tokens, and a model of which only its ARN is known."""
    document = _object(parse(data))
    if endpoint == "converse":
        document = converse.as_messages(document)
    elif endpoint == "count":
        document = _counted(document)
    elif "anthropic_version" not in document:
        raise Refusal("InvokeModel is checked only for Claude, whose body has anthropic_version")
    plain, blobs = _BLOB.subn(b"", data)
    bulk = Bulk(len(data), len(plain), blobs) if blobs else bulk_of(data)
    route = "count" if endpoint == "count" else "messages"
    return pinning.judge(backends, route, pinning.Picked(model), document, bulk, own)


def rewrite_converse(data: bytes, limit: int) -> bytes:
    document = parse(data)
    converse.with_limit(document, limit)
    try:
        return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        raise Refusal("the body has a number out of range") from None


def _counted(document: dict[str, Any]) -> dict[str, Any]:
    match document:
        case {"input": {"converse": dict(call), **others}, **rest} if not (others or rest):
            return converse.as_messages(call)
        case {"input": {"invokeModel": {"body": str(text)}, **others}, **rest} if not (
            others or rest
        ):
            try:
                return _object(parse(base64.b64decode(text, validate=True)))
            except ValueError:
                pass
    raise Refusal("the body must hold one call, as input.converse or input.invokeModel.body")


def _object(document: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise Refusal("the body is not a JSON object")
    return document
