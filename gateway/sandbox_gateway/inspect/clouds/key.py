"""A key that a cloud's own library makes: an OAuth token, or what SigV4 signs with."""

import asyncio
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence

from sandbox_gateway.inspect.key import RETRY_SECONDS, Key
from sandbox_gateway.inspect.key_command import within, without
from sandbox_policy.clouds import uses_login
from sandbox_policy.errors import PolicyError
from sandbox_policy.extras import how_to_install
from sandbox_policy.logins import login_places

_SECONDS = 60
_LIBRARIES = {
    "aws": ("botocore",),
    "google": ("google.auth", "requests"),
    "azure": ("azure.identity",),
}
_LOG_IN = {
    "aws": "check that `aws sts get-caller-identity` works where the gateway starts",
    "google": "run `gcloud auth application-default login` where the gateway starts",
    "azure": "run `az login` where the gateway starts",
}
_DOCUMENTS = {
    "aws": "give JSON with AccessKeyId and SecretAccessKey, as a `credential_process` prints it",
    "google": "give a valid JSON key file of Google's, such as a service account's",
    "azure": "give JSON with a valid tenant, appId and password, as `az ad sp` prints it",
}


class CloudKey(Key):
    """For AWS, the value is the key's id, its secret and the session's token, one on each line."""

    @property
    def _vendor(self) -> str:
        assert self.cloud
        return self.cloud.vendor

    def keep_from(self, writable: Sequence[str]) -> None:
        super().keep_from(writable)
        for place in login_places(self._source, self._environ):
            if within(place, writable):  # Its settings can name a program for the host to run.
                raise PolicyError(
                    f"the sandbox could write {place}, where the {self._vendor} login is kept",
                    "narrow `filesystem.write`, or give the key a `file` or a `command`",
                )

    def narrow(self, writable: Sequence[str]) -> None:
        self._path = without(self._path, writable)  # A login may run `az`, or any other program.

    async def _read(self) -> bytes:
        found = await self._fetched()
        if self._vendor == "aws":  # It takes too long for the first request to wait on the loop.
            await asyncio.to_thread(importlib.import_module, f"{__package__}.sigv4")
        return found

    def fetch(self) -> bytes:
        source, vendor = self._source, self._vendor
        if not all(map(_is_installed, _LIBRARIES[vendor])):
            raise PolicyError(
                f"a key with `cloud: {vendor}` needs that cloud's library, which is not installed",
                how_to_install(vendor),
            )
        self.keep_from(self._writable)
        document = None
        if not uses_login(source):
            text = self._variable(source.env) if source.env else super().fetch()
            document = text.decode("utf-8-sig", "replace")
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-m", f"{__package__}.login"],
                input=json.dumps([source.cloud and source.cloud._asdict(), document]).encode(),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # It could quote the key.
                cwd="/",
                env={**self._environ, "PATH": without(self._path, self._writable)},
                timeout=_SECONDS,
                start_new_session=True,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise self._failure(type(error).__name__) from None
        return done.stdout.splitlines()[-1]

    def _take(self, found: bytes) -> tuple[bytes, tuple[bytes, ...], float]:
        answer = json.loads(found)
        if "failed" in answer:
            raise self._failure(answer["failed"])
        parts = [os.fsencode(part) for part in answer["secrets"]]
        secrets = tuple(self._checked(part) for n, part in enumerate(parts) if part or n < 2)
        lasts = self._source.ttl
        if answer["expires"]:
            lasts = max((answer["expires"] - time.time()) / 2, RETRY_SECONDS)
        return b"\n".join(secrets), secrets, lasts

    def _failure(self, name: str) -> PolicyError:
        fixes = _LOG_IN if uses_login(self._source) else _DOCUMENTS
        return PolicyError(f"{self._vendor}'s library got no key ({name})", fixes[self._vendor])


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Nor is the package above it.
        return False
