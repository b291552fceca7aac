"""One real key: read from the host's environment, a file or a command, and again on expiry."""

import asyncio
import os
import stat
import time
from collections.abc import Mapping, Sequence

from sandbox_gateway.inspect import porter
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import KeySource

MIN_LENGTH = 8  # Masking anything shorter would damage honest replies.
_MAX_LENGTH = 16 * 1024
RETRY_SECONDS = 2.0  # Bounds how often a sandbox can make the host run a key's command.
_REMEMBERED = 4


class Key:
    def __init__(
        self,
        source: KeySource,
        environ: Mapping[str, str],
        writable: Sequence[str] = (),
        index: int = 0,
    ) -> None:
        self._index = index  # Among its policy's keys, which is how the porter knows it.
        self.values: tuple[bytes, ...] = ()  # Newest first; an older one may still be valid.
        self.cloud = source.cloud
        self._current = b""
        self._secrets: list[tuple[bytes, ...]] = [()]  # As `values`, for each reading.
        self._source, self._environ, self._writable = source, environ, writable
        self._path = environ.get("PATH", os.defpath)
        self._read_at = self._expires = float("-inf")
        self._reading: asyncio.Task[PolicyError | None] | None = None

    async def value(self) -> bytes:
        """The current value, or a PolicyError. Concurrent callers share one reading."""
        if self._reading is None or (self._reading.done() and time.monotonic() >= self._expires):
            self._reading = asyncio.create_task(self._refresh())
        if error := await asyncio.shield(self._reading):
            raise PolicyError(error.cause, error.fix)
        return self._current

    def rejected(self) -> None:
        """The service answered 401, so the key may have expired before its `ttl`."""
        self._expires = min(self._expires, self._read_at + RETRY_SECONDS)

    def keep_from(self, writable: Sequence[str]) -> None:
        """Raise if one more sandbox could change the command."""
        if self._source.command:
            from sandbox_gateway.inspect.key_command import check, without  # noqa: PLC0415

            path = without(self._path, self._writable)
            check(self._source.command, {**self._environ, "PATH": path}, writable)

    def narrow(self, writable: Sequence[str]) -> None:
        """Keep these folders out of the command's PATH from now on."""
        if self._source.command:
            from sandbox_gateway.inspect.key_command import without  # noqa: PLC0415

            self._path = without(self._path, writable)

    async def _refresh(self) -> PolicyError | None:
        try:
            self._current, secrets, lasts = self._take(await self._read())
        except PolicyError as error:
            self._expires = time.monotonic() + RETRY_SECONDS
            return error
        if secrets != self._secrets[0]:
            self._secrets = [secrets, *self._secrets[: _REMEMBERED - 1]]
            self.values = tuple(secret for each in self._secrets for secret in each)
        self._read_at = time.monotonic()
        self._expires = self._read_at + lasts
        return None

    def _take(self, found: bytes) -> tuple[bytes, tuple[bytes, ...], float]:
        """What was read as the value, the secrets in that, and the seconds that it may be kept."""
        value = self._checked(found)
        return value, (value,), self._source.ttl

    async def _read(self) -> bytes:
        return self._variable(self._source.env) if self._source.env else await self._fetched()

    def _variable(self, name: str) -> bytes:
        if not self._environ.get(name):
            raise PolicyError(
                f"the policy takes a key from ${name}, which is not set",
                f"export {name} where the gateway starts, or change the policy's `key`",
            )
        return os.fsencode(self._environ[name])

    async def _fetched(self) -> bytes:
        if porter.current:
            return await asyncio.to_thread(porter.current.read_key, self._index)
        return await asyncio.to_thread(self.fetch)

    def fetch(self) -> bytes:
        """Read its file or run its command, which a confined worker cannot."""
        source = self._source
        if source.file is not None:
            return _read_file(source.file)
        from sandbox_gateway.inspect.key_command import run  # noqa: PLC0415

        environ = {**self._environ, "PATH": self._path}
        return run(source.command, environ, self._writable)

    def _checked(self, value: bytes) -> bytes:
        source, value = self._source, value.strip()
        maker = f"`{source.command[0]}`" if source.command else "the cloud's login"
        name = f"${source.env}" if source.env else source.file or maker
        if len(value) > _MAX_LENGTH or not (value.isascii() and value.decode().isprintable()):
            raise PolicyError(
                f"the key from {name} is not one line of printable ASCII",
                "give the key alone; a `command` such as jq can pick it out of a larger file",
            )
        if len(value) < MIN_LENGTH:
            raise PolicyError(
                f"the key from {name} is under {MIN_LENGTH} characters, too short to be"
                " scrubbed from replies",
                "use a longer key, or leave `key` out if the server needs none",
            )
        return value


def _read_file(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(0, "not a regular file")
            return file.read(2 * _MAX_LENGTH)
    except OSError as error:
        raise PolicyError(
            f"the key file {path} cannot be read ({error.strerror})",
            "put the key in that file, or change the policy's `key`",
        ) from None
