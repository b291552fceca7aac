"""The real keys that a policy names."""

import os
from collections.abc import Iterator, Mapping

from sandbox_gateway.inspect import porter
from sandbox_gateway.inspect.key import Key
from sandbox_policy.clouds import secret_variables
from sandbox_policy.errors import PolicyError
from sandbox_policy.logins import login_places
from sandbox_policy.sealed import KeySource, Policy

__all__ = ["Key", "Keys"]


class Keys:
    """Every key that one policy names. A gateway has one of these, from its own policy."""

    def __init__(self, policy: Policy, environ: Mapping[str, str] = os.environ) -> None:
        writable = policy.filesystem.write
        self._keys = {
            source: _kind(source)(source, environ, writable, index)
            for index, source in enumerate(dict.fromkeys(policy.keys))
        }

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys.values())

    def __getitem__(self, source: KeySource) -> Key:
        return self._keys[source]

    def keep_from(self, sandbox: Policy) -> None:
        """Raise if a sandbox with a policy of its own could get at one of these keys."""
        from sandbox_gateway.inspect.key_command import within  # noqa: PLC0415

        files = sandbox.filesystem
        hidden = {*files.absent, *(source.file for source in sandbox.keys)}
        hidden.update(place for source in sandbox.keys for place in login_places(source))
        granted = files.read + files.write
        for source, key in self._keys.items():
            # Hidden by its own policy, the file's links are pinned, and its renewal ends the run.
            for path in [p for p in (source.file, *login_places(source)) if p and p not in hidden]:
                if within(path, granted) or any(within(each, [path]) for each in granted):
                    raise PolicyError(
                        f"the policy grants {path}, a key file of the shared gateway's",
                        "add it to `filesystem.absent`, or move it out of the granted folder",
                    )
            for name in set(secret_variables(source)).intersection(sandbox.process.env):
                raise PolicyError(
                    f"{name} holds a real key of the shared gateway's",
                    "remove it from `process.env`",
                )
            key.keep_from(files.write)
            key.narrow(files.write)
        if porter.current:
            porter.current.keep_from(files.write)

    async def load(self) -> None:
        """Read them all, so that a missing one stops the run at its start."""
        for key in self._keys.values():
            await key.value()


def _kind(source: KeySource) -> type[Key]:
    if source.cloud is None:
        return Key
    from sandbox_gateway.inspect.clouds.key import CloudKey  # noqa: PLC0415

    return CloudKey
