"""What is open on an inference backend: exact routes, and the features it may allow by name."""

import re

from sandbox_policy.sealed import Api, Backend

VERTEX_PATH = re.compile(r"(.*)/v1/projects/([^/]+)/locations/([^/]+)")
_ID = r"[A-Za-z0-9][A-Za-z0-9._@-]*"
_GEMINI_MODEL = rf"/v1(?:beta|alpha)?/(?:models|tunedModels)/{_ID}"
_VERTEX_CLAUDE = rf"/publishers/anthropic/models/{_ID}"
_VERTEX_GEMINI = rf"/publishers/google/models/{_ID}"
_BEDROCK_MODEL = r"/model/[A-Za-z0-9][A-Za-z0-9._:%-]*"  # An ARN has its slashes escaped.

# (method, path below the backend's URL, name). Never a prefix: `/v1/messages` would admit
# `/v1/messages/batches`, and `/responses` every stored reply.
ROUTES: dict[Api, tuple[tuple[str, str, str], ...]] = {
    "anthropic": (
        ("POST", "/v1/messages", "messages"),
        ("POST", "/v1/messages/count_tokens", "count"),
        ("GET", rf"/v1/models(?:/{_ID})?", "models"),
    ),
    "openai": (
        ("POST", "/chat/completions", "chat"),
        ("POST", "/responses", "responses"),
        ("POST", "/responses/compact", "compact"),
        ("POST", "/responses/input_tokens", "count"),
        ("POST", "/embeddings", "embed"),
        ("GET", rf"/models(?:/{_ID}(?::{_ID})*)?", "models"),
    ),
    "gemini": (
        ("POST", rf"{_GEMINI_MODEL}:(?:generateContent|streamGenerateContent)", "generate"),
        ("POST", rf"{_GEMINI_MODEL}:countTokens", "count"),
        ("POST", rf"{_GEMINI_MODEL}:(?:embedContent|batchEmbedContents)", "embed"),
        ("GET", rf"/v1(?:beta|alpha)?/models(?:/{_ID})?", "models"),
    ),
    "bedrock": (
        ("POST", rf"{_BEDROCK_MODEL}/(?:invoke|invoke-with-response-stream)", "invoke"),
        ("POST", rf"{_BEDROCK_MODEL}/(?:converse|converse-stream)", "converse"),
        ("POST", rf"{_BEDROCK_MODEL}/count-tokens", "count"),
    ),
    "vertex": (
        ("POST", "/publishers/anthropic/models/count-tokens:rawPredict", "count"),
        (
            "POST",
            rf"{_VERTEX_CLAUDE}:(?:rawPredict|streamRawPredict)",
            "messages",
        ),
        ("POST", rf"{_VERTEX_GEMINI}:(?:generateContent|streamGenerateContent)", "generate"),
        ("POST", rf"{_VERTEX_GEMINI}:countTokens", "count"),
        ("POST", rf"{_VERTEX_GEMINI}:embedContent", "embed"),
    ),
}
ROUTES["azure"] = (
    ("POST", rf"/openai/deployments/{_ID}/chat/completions", "chat"),
    ("POST", rf"/openai/deployments/{_ID}/embeddings", "embed"),
    *((method, f"/openai(?:/v1)?{path}", name) for method, path, name in ROUTES["openai"]),
    *((method, f"/anthropic{path}", name) for method, path, name in ROUTES["anthropic"]),
)

_EVERY_API = {"web-search", "mcp", "url-sources", "code-execution", "stored-data", "other-tools"}
FEATURES: dict[Api, set[str]] = {
    "anthropic": _EVERY_API | {"web-fetch", "tool-search", "advisor", "fallbacks", "region"},
    "openai": _EVERY_API | {"file-search", "tool-search", "image-generation", "background"},
    "gemini": _EVERY_API | {"web-fetch", "file-search"},
}
# A cloud has those of the APIs that it carries.
FEATURES["bedrock"] = FEATURES["anthropic"]
FEATURES["vertex"] = FEATURES["anthropic"] | FEATURES["gemini"]
FEATURES["azure"] = FEATURES["anthropic"] | FEATURES["openai"]


def bases(backend: Backend) -> list[str]:
    """The paths below which its routes are. Google's own SDK uses Vertex's other version."""
    if backend.api == "vertex" and (match := VERTEX_PATH.fullmatch(backend.path)):
        return [backend.path, match.expand(r"\1/v1beta1/projects/\2/locations/\3")]
    return [backend.path]


def route(backend: Backend, method: str, path: str) -> str | None:
    """The name of the built-in route that a canonical `path` is on this backend, if any."""
    for base in filter(path.startswith, bases(backend)):
        below = path[len(base) :]
        for route_method, pattern, name in ROUTES[backend.api]:
            if method == route_method and re.fullmatch(pattern, below):
                return name
    return None
