"""Gets a token or a signing key through a cloud's own library. The porter runs it as a program.

It reads a `Cloud`'s fields and perhaps a document as JSON, and prints `secrets` and `expires`,
or else `failed`. That is only an exception's name: its text could quote a key.
"""

import json
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

_Cloud = dict[str, str]
_Document = dict[str, Any] | None  # None stands for the host's login.
_Found = tuple[list[str | None], float | None]


def _aws(cloud: _Cloud, document: _Document) -> _Found:
    if document is not None:  # As a `credential_process` prints it.
        until = document.get("Expiration")
        secrets = [document["AccessKeyId"], document["SecretAccessKey"]]
        expires = datetime.fromisoformat(until).timestamp() if until else None
        return [*secrets, document.get("SessionToken")], expires
    from botocore.exceptions import NoCredentialsError  # noqa: PLC0415
    from botocore.session import Session  # noqa: PLC0415

    if (found := Session(profile=cloud["profile"] or None).get_credentials()) is None:
        raise NoCredentialsError
    # botocore does not say when it ends, but renews one that has under ten minutes left.
    frozen = found.get_frozen_credentials()
    return [frozen.access_key, frozen.secret_key, frozen.token], None


def _google(cloud: _Cloud, document: _Document) -> _Found:
    import google.auth  # noqa: PLC0415
    from google.auth.transport.requests import Request  # noqa: PLC0415

    library: Any = google.auth
    if document is None:
        found, _ = library.default(cloud["scope"].split())
    else:
        found, _ = library.load_credentials_from_dict(document, cloud["scope"].split())
    found.refresh(Request())
    return [found.token], found.expiry and found.expiry.replace(tzinfo=UTC).timestamp()


def _azure(cloud: _Cloud, document: _Document) -> _Found:
    from azure.identity import ClientSecretCredential, DefaultAzureCredential  # noqa: PLC0415

    if document is None:
        token = DefaultAzureCredential().get_token(cloud["scope"])
    else:  # As `az ad sp create-for-rbac` prints it.
        principal = document["tenant"], document["appId"], document["password"]
        token = ClientSecretCredential(*principal).get_token(cloud["scope"])
    return [token.token], token.expires_on


_VENDORS: dict[str, Callable[[_Cloud, _Document], _Found]] = {
    "aws": _aws,
    "google": _google,
    "azure": _azure,
}


def _main() -> None:
    cloud, text = json.load(sys.stdin)
    answer: dict[str, object]
    try:
        document = None if text is None else dict(json.loads(text))
        secrets, expires = _VENDORS[cloud["vendor"]](cloud, document)
        answer = {"secrets": [str(secret or "") for secret in secrets], "expires": expires}
    except Exception as error:
        answer = {"failed": type(error).__name__}
    print(f"\n{json.dumps(answer)}")  # On a line of its own, whatever a library has printed.


if __name__ == "__main__":
    _main()
