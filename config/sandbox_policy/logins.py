"""Where a cloud's library looks for its login. That depends on the host, so it is in no seal."""

import os
from collections.abc import Mapping

from sandbox_policy.clouds import uses_login
from sandbox_policy.sealed import KeySource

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


def login_places(key: KeySource, environ: Mapping[str, str] = os.environ) -> list[str]:
    """Files and folders. The library runs in `/`, so a relative path starts there."""
    if not (key.cloud and uses_login(key)):
        return []
    named = (environ.get(name) or usual for name, usual in _PLACES[key.cloud.vendor].items())
    home = environ.get("HOME") or os.path.expanduser("~")
    expanded = (home + path[1:] if path.startswith("~/") else path for path in named if path)
    return [os.path.normpath(os.path.join("/", path)) for path in expanded]
