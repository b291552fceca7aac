"""Whether a hidden file may have been read, between a save on the host and the return of its mask.

inotify does not say who opened a file. So the one open that writes a new file is taken to be the
host's, under whichever name, and any other open, or a move away, is taken to be the command's.
"""

from collections.abc import Set

CLOSED_WRITE, CLOSED_READ, OPENED, MOVED_FROM, MOVED_TO = 0x8, 0x10, 0x20, 0x40, 0x80
CREATED, DELETED = 0x100, 0x200
EVENTS = CLOSED_WRITE | CLOSED_READ | OPENED | MOVED_FROM | MOVED_TO | CREATED | DELETED
_MOST_NEW = 10_000


class Exposure:
    def __init__(self, secrets: Set[str]) -> None:
        self.read: set[str] = set()
        self._secrets = secrets
        # For each file that is new beside a secret, or is one and has no mask: what is left of the
        # writer's own events. None once anything else has happened to it.
        self._new: dict[str, int | None] = {}
        self._moving: tuple[int, int | None] = (0, 0)

    def see(self, path: str, event: int, cookie: int) -> None:
        new = self._new
        if event & CREATED:
            if len(new) >= _MOST_NEW:  # Forget the past of all but the secrets.
                self._new = new = {p: left for p, left in new.items() if p in self._secrets}
            new[path] = OPENED | CLOSED_WRITE
        elif event & MOVED_TO:
            new[path] = self._moving[1] if self._moving[0] == cookie else 0
        elif path not in new:
            return
        elif event & MOVED_FROM:
            self._moving = cookie, new.pop(path)
            if path in self._secrets:
                self.read.add(path)
        elif event & DELETED:
            del new[path]
        else:
            left = new[path]
            new[path] = left & ~event if left and left & event else None
        if path in self._secrets and new.get(path, 0) is None:
            self.read.add(path)

    def missed(self, changed: Set[str]) -> None:
        """Events were lost, while the paths in `changed` were replaced."""
        self.read |= self._secrets & (changed | self._new.keys())
        self._new = dict.fromkeys(self._new)

    def covered(self, path: str) -> None:
        """Its mask is back, and every event from before that has been seen."""
        self._new.pop(path, None)
