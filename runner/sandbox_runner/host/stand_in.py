"""How a child of ours enters a sandbox to act on paths that the command chose."""

import os
from contextlib import suppress

from sandbox_runner import linux


def join_user(namespace: int) -> None:
    """Without our groups. Where the namespace forbids dropping them, the command has them too."""
    linux.call("setns", namespace, linux.CLONE_NEWUSER)
    with suppress(PermissionError):
        os.setgroups([])
