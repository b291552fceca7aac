"""What a key with `cloud` is made of: the hosts, and the variables that hold its secrets."""

import re

from sandbox_policy.sealed import KeySource

# Its groups are the service and the region.
AWS_HOST = re.compile(
    r"(?:.*\.)?(?!dualstack\.)([a-z0-9-]+?)(?:-fips)?(?:\.dualstack)?"
    r"\.([a-z]+(?:-[a-z]+)+-\d+)\.(?:vpce\.)?(?:amazonaws\.com(?:\.cn)?|api\.aws)"
)
_VARIABLES = {
    "aws": """AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_SECURITY_TOKEN
        AWS_CONTAINER_AUTHORIZATION_TOKEN""",
    "google": "",
    "azure": "AZURE_CLIENT_SECRET AZURE_CLIENT_CERTIFICATE_PASSWORD AZURE_PASSWORD IDENTITY_HEADER",
}


def uses_login(key: KeySource) -> bool:
    """Whether the library looks for the host's login, since the policy names no source."""
    return key.cloud is not None and not (key.env or key.file or key.command)


def secret_variables(key: KeySource) -> list[str]:
    """The host's variables that may hold this key, or what it is got with."""
    if key.cloud and uses_login(key):
        return _VARIABLES[key.cloud.vendor].split()
    return [key.env] if key.env else []
