"""Files that the user asks us to write on the host, where an earlier run may have set a trap."""

import os
from typing import BinaryIO

from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, paths


def refuse_planted_links(path: str, policy: Policy | None) -> None:
    """A link on the way to `path` could make us write where the sandbox itself cannot."""
    writable = history.writable_tops(policy)
    for link in paths.resolve(os.path.join(os.getcwd(), path)).links:
        if paths.nearest(os.path.dirname(link), writable) or history.could_have_made(link):
            raise SandboxError(
                f"{path} passes through the link {link}, which a sandbox could have made",
                "remove the link; or if you made it yourself, name its target",
            )


def open_output(path: str, policy: Policy | None) -> BinaryIO:
    refuse_planted_links(path, policy)
    try:
        # Without O_NONBLOCK, a FIFO left at that name would block us for ever.
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o666)
    except OSError as error:
        raise SandboxError(
            f"cannot write {path}: {error.strerror}",
            "name a file in a directory that you can write",
        ) from None
    os.set_blocking(fd, True)
    return open(fd, "wb")
