"""What a sandbox is told: each backend's base URL, and a placeholder in place of each key."""

from sandbox_policy.apis import VERTEX_PATH
from sandbox_policy.clouds import AWS_HOST
from sandbox_policy.sealed import Api, Backend, Policy

_VARIABLES: dict[Api, tuple[str, str]] = {
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
}
PLACEHOLDER = "sandbox-placeholder-"


def placeholder(variable: str) -> str:
    """Not a secret. It stays the same between runs, so a client may save it."""
    return PLACEHOLDER + variable


def _aws(region: str) -> dict[str, str]:
    """A client signs with these, and so looks nowhere else. The gateway signs again."""
    env = {name: placeholder(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    regions = {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
    return env | regions | {"AWS_EC2_METADATA_DISABLED": "true"}


def _cloud(backend: Backend, policy: Policy) -> dict[str, str]:
    url = backend.url
    if backend.api == "azure":
        keys = "AZURE_OPENAI_API_KEY", "ANTHROPIC_FOUNDRY_API_KEY"
        urls = {"AZURE_OPENAI_ENDPOINT": url, "ANTHROPIC_FOUNDRY_BASE_URL": f"{url}/anthropic"}
        return urls | {name: placeholder(name) for name in keys}
    if backend.api == "bedrock":
        host, cloud = AWS_HOST.fullmatch(backend.host), backend.key and backend.key.cloud
        return _aws(cloud.region if cloud else host[2] if host else "us-east-1") | {
            "ANTHROPIC_BEDROCK_BASE_URL": url,
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url,
            "AWS_BEARER_TOKEN_BEDROCK": placeholder("AWS_BEARER_TOKEN_BEDROCK"),
        }
    place = VERTEX_PATH.fullmatch(url)
    assert place
    root, project, location = place.groups()
    has_gemini = any(each.api == "gemini" for each in policy.inference.backends)
    return {
        "ANTHROPIC_VERTEX_BASE_URL": f"{root}/v1",
        "ANTHROPIC_VERTEX_PROJECT_ID": project,
        "CLOUD_ML_REGION": location,
        "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
        "GOOGLE_GENAI_USE_VERTEXAI": "false" if has_gemini else "true",
        "GOOGLE_VERTEX_BASE_URL": root,
        "GOOGLE_CLOUD_PROJECT": project,
        "GOOGLE_CLOUD_LOCATION": location,
    }


def sandbox_env(policy: Policy) -> dict[str, str]:
    env: dict[str, str] = {}
    for backend in reversed(policy.inference.backends):  # The first of each API is the default.
        if backend.api not in _VARIABLES:
            env |= _cloud(backend, policy)
            continue
        url, key = _VARIABLES[backend.api]
        env[url], env[key] = backend.url, placeholder(key)
        if backend.api == "openai":
            env["OPENAI_API_BASE"] = backend.url  # The older name, which many agents still read.
    for credential in policy.network.credentials:
        if (cloud := credential.key.cloud) and cloud.vendor == "aws":
            env = _aws(cloud.region) | env
        env[credential.env] = placeholder(credential.env)
    return env
