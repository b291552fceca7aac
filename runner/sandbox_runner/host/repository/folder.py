"""Where the sandbox's git and the supervisor meet. The command can write all of it."""

import os
from contextlib import suppress

from sandbox_runner.host import git, paths

INSIDE = "/dev/.sandbox/git"


class Folder:
    def __init__(self, run_dir: str) -> None:
        self.path = f"{run_dir}/git"
        os.mkdir(self.path, 0o700)

    def give(self, uid: int, gid: int) -> None:
        """Before the command starts, if it is to be another user of the host's."""
        for name in (".", *os.listdir(self.path)):
            os.chown(f"{self.path}/{name}", uid, gid)

    def read(self, name: str) -> bytes:
        return paths.read(f"{self.path}/{name}", git.MOST_CONFIG)

    def create(self, name: str, data: bytes) -> None:
        """FileExistsError if the name is taken, so no link is followed."""
        with open(f"{self.path}/{name}", "xb") as file:
            if os.geteuid() == 0:
                owner = os.stat(self.path)
                os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
            file.write(data)

    def put(self, name: str, data: bytes) -> None:
        self.create(new := os.urandom(8).hex(), data)
        self.rename(new, name)

    def rename(self, old: str, new: str) -> None:
        os.rename(f"{self.path}/{old}", f"{self.path}/{new}")

    def remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self.path}/{name}")
