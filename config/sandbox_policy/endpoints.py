"""Which hosts serve models, and which headers never reach one."""

import re

from sandbox_policy.sealed import Backend

# Hosts that serve models to anyone who brings a key. No list of them can be whole: this one stops
# a broad rule from opening the best known by accident.
_MODEL_HOSTS = {
    "ai-gateway.vercel.sh",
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
    "gateway.ai.cloudflare.com",
    "models.github.ai",
    "openrouter.ai",
    "router.huggingface.co",
}
# Those with a region or a customer in their name.
_MODEL_HOST_FAMILIES = (
    r".*\.(api\.openai\.com|openai\.azure\.com|services\.ai\.azure\.com)",
    r"((.*-)?aiplatform|generativelanguage(\.mtls)?|cloudcode-pa)\.googleapis\.com",
    r"bedrock-runtime.*\.(amazonaws\.com|api\.aws)",
)
# Add new ones here. A stored policy may name them, so it loads, and they are closed all the same.
_LATER_MODEL_HOSTS = (
    r"(.*-)?(aiplatform|generativelanguage|claude|cloudcode-pa)"
    r"(\.[a-z0-9-]+\.rep)?(\.mtls)?(\.sandbox)?\.googleapis\.com",
    # AWS has other domains for China, Europe and governments, so its region marks the name.
    r"(.*\.)?(bedrock(-runtime|-mantle|-agent-runtime|-agentcore)?|aws-external-anthropic)(-fips)?"
    r"\.[a-z]+(-[a-z]+)+-\d+\.(vpce\.)?(amazonaws|api|c2s|sc2s|cloud|csp)\..+",
)

# Parts of the names of request headers that no policy can pass to a backend.
_NEVER_PASSES = {
    "could carry a key": "auth|(?<!^idempotency-)key|token|secret|password|cookie|credential|jwt"
    "|assertion|bearer",
    "could pick another account": "organi[sz]ation|(^|-)org(-|$)|project|account|workspace|profile",
    "could hide the usage in a reply": "exclude|omit|field-?mask|usage|encoding|range$|^prefer$",
    "could change where the request goes": "override|forwarded|rewrite|-ur[il]$|-host$|-method$",
}


def endpoint(backend: Backend, method: str, path: str) -> str | None:
    """The name of the built-in route that a canonical `path` is on this backend, if any."""
    from sandbox_policy.apis import route  # noqa: PLC0415

    return route(backend, method, path)


def is_model_host(host: str) -> bool:
    """Whether a canonical `host` is a well-known model provider."""
    return cannot_be_named(host) or any(re.fullmatch(each, host) for each in _LATER_MODEL_HOSTS)


def cannot_be_named(host: str) -> bool:
    """Whether it is one of those for which an allow rule or a tunnel has always been an error."""
    return host in _MODEL_HOSTS or any(re.fullmatch(each, host) for each in _MODEL_HOST_FAMILIES)


def never_passes(header: str) -> str | None:
    """Why a backend is never sent this lower-case header, if so. Some servers read `_` as `-`."""
    name = header.replace("_", "-")
    return next((why for why, parts in _NEVER_PASSES.items() if re.search(parts, name)), None)
