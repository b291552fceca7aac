"""A variable that is passed in names something on the host: bring that along, or say so."""

import os
import re
from collections.abc import Iterator, Sequence

from sandbox_policy.paths import nearest
from sandbox_policy.sealed import Process
from sandbox_runner.host import paths
from sandbox_runner.host.grants import Grants
from sandbox_runner.plan.mounts import Mount

_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")
_ZONES, _LOCALES = "/usr/share/zoneinfo", "/usr/lib/locale"
_OWN = ("/tmp", "/var/tmp")
_MOST_DATA = 1 << 18  # ncurses reads 32 KiB of an entry, and the largest zone has 4 KiB.
# Their values need not be inside: PATH may list too much, and the gateway sets its own trust.
_NOT_OPENED = re.compile(r"PATH|TZ|TERMINFO\w*|\w*(CERT|CA_BUNDLE|CAINFO|SSL_)\w*")


class Passed:
    def __init__(self, process: Process, grants: Grants, roots: Sequence[str]) -> None:
        """`roots` are the trees at /, if the programs are not the host's."""
        self._grants, self._roots = grants, roots
        self._hosts = {name: os.environ[name] for name in process.env if name in os.environ}
        self._values = self._hosts | dict(process.values)
        self.mounts: list[Mount] = []
        self.env: dict[str, str] = {}  # In place of the host's values.
        self.notices = list(self._unseen_paths())

    def bring(self) -> None:
        if re.fullmatch(r"\w[\w.+-]*", term := self._values.get("TERM", "")):
            self._terminal(f"{term[0]}/{term}")
        if zone := self._values.get("TZ", "").lstrip(":"):
            place = os.path.normpath(os.path.join(_ZONES, zone))
            if not self._inside(place):
                source = os.path.join(os.environ.get("TZDIR") or _ZONES, zone)
                self._copy(source, place, b"TZif")
        for name, locale in self._hosts.items() if self._roots else ():
            if re.fullmatch(r"LANG|LC_\w+", name) and not self._has_locale(locale):
                self.env[name] = "C.UTF-8"
                self.notices.append(f"the root has no locale {locale}, so {name} is C.UTF-8")

    def _terminal(self, entry: str) -> None:
        if any(self._inside(f"{directory}/{entry}") for directory in _TERMINFO):
            return
        own = [os.environ.get("TERMINFO", ""), os.path.expanduser("~/.terminfo")]
        listed = (*own, *os.environ.get("TERMINFO_DIRS", "").split(":"), *_TERMINFO)
        for directory in filter(os.path.isabs, listed):
            if self._copy(f"{directory}/{entry}", f"{_TERMINFO[0]}/{entry}", b"\x1a\1", b"\x1e\2"):
                self.env["TERMINFO"] = _TERMINFO[0]
                return

    def _copy(self, source: str, place: str, *magic: bytes) -> bool:
        """Only a file of that kind, and through no link that a sandbox could have made."""
        found = paths.resolve(source)
        data = paths.read(found.path, _MOST_DATA)
        if self._grants.planted(found) or self._grants.writable(place):
            return False
        if copied := data.startswith(magic) and len(data) < _MOST_DATA:
            self.mounts.append(Mount("file", place, text=data.decode(errors="surrogateescape")))
        return copied

    def _has_locale(self, locale: str) -> bool:
        language, dot, charset = locale.partition(".")
        stored = language + dot + charset.lower().replace("-", "")
        if language in ("", "C", "POSIX") or self._inside(f"{_LOCALES}/{stored}"):
            return True
        # An archive's names come before its data.
        heads = (paths.read(f"{root}{_LOCALES}/locale-archive") for root in self._roots)
        return any(os.fsencode(stored) + b"\0" in head for head in heads)

    def _unseen_paths(self) -> Iterator[str]:
        for name, value in self._hosts.items():
            for path in () if _NOT_OPENED.fullmatch(name) else value.split(":"):
                if not os.path.isabs(path) or nearest(path, ("/dev", "/proc")):
                    continue
                if path not in _OWN and os.path.exists(path) and not self._inside(path):
                    yield (
                        f"{name} names {path}, which is not in the sandbox: grant it under "
                        f"filesystem, or take {name} out of process.env"
                    )

    def _inside(self, path: str) -> bool:
        if any(paths.status(root + paths.resolve(path, root).path) for root in self._roots):
            return True
        return os.path.exists(path) and not self._grants.unseen(paths.resolve(path))
