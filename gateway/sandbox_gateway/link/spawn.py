"""Start a program in a session of its own. Standard library only: a sandbox's init uses it too."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

if not hasattr(os, "memfd_create"):  # As old a C library as below. Init cannot import late.
    import sandbox_gateway.link.old_spawn  # noqa: F401


def spawn_in_session(
    path: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    actions: Sequence[tuple[Any, ...]],
    defaults: Collection[int] = (),
) -> int:
    """`os.posix_spawn` with `setsid`, no signal blocked, and `defaults` given their default."""
    try:
        return os.posix_spawn(
            path,
            list(argv),
            env,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=defaults,
        )
    except NotImplementedError:  # This Python was built for an old C library, as conda's is.
        from sandbox_gateway.link.old_spawn import through_libc  # noqa: PLC0415

        return through_libc(path, argv, env, actions, defaults)
