"""Where each cloud's own library finds a login on the host. No sandbox may see or change these."""

import os
import re
from collections.abc import Mapping

from sandbox_policy.sealed import KeySource

# Its groups are the service and the region.
AWS_HOST = re.compile(
    r"(?:.*\.)?(?!dualstack\.)([a-z0-9-]+?)(?:-fips)?(?:\.dualstack)?"
    r"\.([a-z]+(?:-[a-z]+)+-\d+)\.(?:vpce\.)?(?:amazonaws\.com(?:\.cn)?|api\.aws)"
)
# Each variable that names a place, with the place that is used without it.
_PLACES = {
    "aws": {
        "": "~/.aws",
        "AWS_CONFIG_FILE": "",
        "AWS_SHARED_CREDENTIALS_FILE": "",
        "AWS_CREDENTIAL_FILE": "",
        "AWS_WEB_IDENTITY_TOKEN_FILE": "",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "",
        "BOTO_CONFIG": "~/.boto",
    },
    "google": {"CLOUDSDK_CONFIG": "~/.config/gcloud", "GOOGLE_APPLICATION_CREDENTIALS": ""},
    "azure": {
        "": "~/.IdentityService",
        "AZURE_CONFIG_DIR": "~/.azure",
        "AZURE_CLIENT_CERTIFICATE_PATH": "",
        "AZURE_FEDERATED_TOKEN_FILE": "",
    },
}
_VARIABLES = {
    "aws": """AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_SECURITY_TOKEN
        AWS_CONTAINER_AUTHORIZATION_TOKEN""",
    "google": "",
    "azure": "AZURE_CLIENT_SECRET AZURE_CLIENT_CERTIFICATE_PASSWORD AZURE_PASSWORD IDENTITY_HEADER",
}


def uses_login(key: KeySource) -> bool:
    """Whether the library looks for the host's login, since the policy names no source."""
    return key.cloud is not None and not (key.env or key.file or key.command)


def login_places(key: KeySource, environ: Mapping[str, str] = os.environ) -> list[str]:
    """Files and folders. The library runs in `/`, so a relative path starts there."""
    if not (key.cloud and uses_login(key)):
        return []
    named = (environ.get(name) or usual for name, usual in _PLACES[key.cloud.vendor].items())
    home = environ.get("HOME") or os.path.expanduser("~")
    expanded = (home + path[1:] if path.startswith("~/") else path for path in named if path)
    return [os.path.normpath(os.path.join("/", path)) for path in expanded]


def secret_variables(key: KeySource) -> list[str]:
    """The host's variables that may hold this key, or what it is got with."""
    if key.cloud and uses_login(key):
        return _VARIABLES[key.cloud.vendor].split()
    return [key.env] if key.env else []
