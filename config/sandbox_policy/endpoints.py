"""What is open on an inference backend: exact routes, and the features it may allow by name."""

import re

from sandbox_policy.sealed import Api, Backend

_ID = r"[A-Za-z0-9][A-Za-z0-9._@-]*"
_GEMINI_MODEL = rf"/v1(?:beta|alpha)?/(?:models|tunedModels)/{_ID}"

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
}

_EVERY_API = {"web-search", "mcp", "url-sources", "code-execution", "stored-data", "other-tools"}
FEATURES: dict[Api, set[str]] = {
    "anthropic": _EVERY_API | {"web-fetch", "tool-search", "advisor", "fallbacks", "region"},
    "openai": _EVERY_API | {"file-search", "tool-search", "image-generation", "background"},
    "gemini": _EVERY_API | {"web-fetch", "file-search"},
}

# Hosts that serve models to anyone who brings a key. No list of them can be whole: this one stops
# a broad rule from opening the best known by accident.
_MODEL_HOSTS = {
    "ai-gateway.vercel.sh",
    "aiplatform.googleapis.com",
    "api-inference.huggingface.co",
    "api.anthropic.com",
    "api.cerebras.ai",
    "api.cohere.ai",
    "api.cohere.com",
    "api.deepinfra.com",
    "api.deepseek.com",
    "api.fireworks.ai",
    "api.groq.com",
    "api.mistral.ai",
    "api.moonshot.ai",
    "api.openai.com",
    "api.perplexity.ai",
    "api.replicate.com",
    "api.together.ai",
    "api.together.xyz",
    "api.x.ai",
    "cloudcode-pa.googleapis.com",
    "gateway.ai.cloudflare.com",
    "generativelanguage.googleapis.com",
    "generativelanguage.mtls.googleapis.com",
    "models.github.ai",
    "openrouter.ai",
    "router.huggingface.co",
}
_MODEL_SUFFIXES = (
    ".api.openai.com",
    ".openai.azure.com",
    ".services.ai.azure.com",
    "-aiplatform.googleapis.com",
)


def endpoint(backend: Backend, method: str, path: str) -> str | None:
    """The name of the built-in route that a canonical `path` is on this backend, if any."""
    if path.startswith(backend.path):
        below = path[len(backend.path) :]
        for route_method, pattern, name in ROUTES[backend.api]:
            if method == route_method and re.fullmatch(pattern, below):
                return name
    return None


def is_model_host(host: str) -> bool:
    """Whether a canonical `host` is a well-known model provider."""
    return (
        host in _MODEL_HOSTS
        or host.endswith(_MODEL_SUFFIXES)
        or (host.startswith("bedrock-runtime") and host.endswith((".amazonaws.com", ".api.aws")))
    )
