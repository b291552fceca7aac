"""What a snapshot is made of: stacks of overlay layers, in the state directory."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from sandbox_runner.host import joined, ranges, store

Stack = tuple[str, ...]  # Oldest first.


class Contents:
    def __init__(self, started: int, owners: bool) -> None:
        self.started = started  # When the host's files were first seen.
        self.owners = owners  # Whether its files keep them, as under `process.user: root`.
        self.image = ""  # As its policy named it, if there was one.
        self.image_id = ""  # The digest of the image's configuration, which names its layers.
        self.home = ""
        self.above: Stack = ()  # What lies on the image.
        self.workspace: dict[str, Stack] = {}  # Grant: its changes.
        self.scratch: dict[str, Stack] = {}  # The home is `~`, as its path depends on the policy.
        self.leases = [store.new_layers()]  # Its own, then those of snapshots that it lies on.

    def place(self, part: str, at: str = "") -> str:
        """Where its own layer of a `part` goes: in a folder where each has its path inside."""
        path = f"{self.leases[0].path}/{part}{at}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return path

    def views(self) -> list[str]:
        """Each such folder but the image's."""
        return [f"{it.path}/{part}" for it in self.leases for part in ("workspace", "scratch")]

    def with_rights(self, job: Callable[[], Any], fds: Sequence[int] = ()) -> Any:
        """Call `job` with every right to these files. It may use `fds`, and returns JSON."""
        if not (self.owners and os.geteuid()):
            return job()
        with ranges.namespace() as namespace:
            return joined.call(namespace, job, fds)

    def first_id(self) -> int:
        """As which id `with_rights` sees the sandbox's root."""
        return ranges.find().root_uid if self.owners and not os.geteuid() else 0
