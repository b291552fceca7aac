"""What a sandbox is told: each backend's base URL, and a placeholder in place of each key."""

from sandbox_policy.sealed import Api, Policy

_VARIABLES: dict[Api, tuple[str, str]] = {
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
}
PLACEHOLDER = "sandbox-placeholder-"


def placeholder(variable: str) -> str:
    """Not a secret. It stays the same between runs, so a client may save it."""
    return PLACEHOLDER + variable


def sandbox_env(policy: Policy) -> dict[str, str]:
    env = {}
    for backend in reversed(policy.inference.backends):  # The first of each API is the default.
        url, key = _VARIABLES[backend.api]
        env[url], env[key] = backend.url, placeholder(key)
        if backend.api == "openai":
            env["OPENAI_API_BASE"] = backend.url  # The older name, which many agents still read.
    for credential in policy.network.credentials:
        env[credential.env] = placeholder(credential.env)
    return env
