"""An event and a hint for a write that a mount refused.

The kernel reports such a write only to the program that tried it, so we go by what that program
prints. This enforces nothing. The text is the sandbox's, and can only choose among paths of ours.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from sandbox_gateway.link.events import Event
from sandbox_policy.paths import nearest
from sandbox_runner.host.files import Files

_ERROR = re.compile(rb"[Rr]ead-only file system|(?:Device or )?resource busy")
_STYLE = re.compile(r"\x1b\[[0-9;]*m")
# In quotes, or as the last word before the error.
_NAME = re.compile(r"""(?<!\w)['"`‘]([^'"`‘’]+)['"`’]|(?<!\S)([^\s'"`’]+): (?i:read-only|device)""")
_AROUND = 400  # Bytes of a line, on each side of the error.
_MOST_ERRORS = 10_000
_MOST_EVENTS = 100


class RefusedWrites:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._cwd = files.cwd
        if files.cwd == files.policy.workdir:
            with suppress(OSError):  # The command may have removed it.
                self._cwd = os.getcwd()
        self._left = _MOST_ERRORS
        self._told: set[str] = set()

    def events(self, output: bytes) -> Iterator[Event]:
        """One for each guard or grant that `output` is the first to complain of."""
        for error in islice(_ERROR.finditer(output), max(self._left, 0)):
            self._left -= 1
            before = output[max(error.start() - _AROUND, 0) : error.start()].rpartition(b"\n")[2]
            after = output[error.start() : error.end() + _AROUND].partition(b"\n")[0]
            for quoted, bare in _NAME.findall(_STYLE.sub("", os.fsdecode(before + after))):
                found = self._explain(os.path.normpath(os.path.join(self._cwd, quoted or bare)))
                if found and found[0] not in self._told and len(self._told) < _MOST_EVENTS:
                    path, what, hint = found
                    self._told.add(path)
                    reason = f"the command says that it could not write there: it is {what}"
                    event: Event = {"domain": "filesystem", "decision": "deny", "kind": "guard"}
                    yield event | {"path": path, "reason": reason, "hint": hint}

    def _explain(self, path: str) -> tuple[str, str, str] | None:
        """The guard or grant that keeps `path` from being written, what it is, and what to do."""
        files, on_host = self._files, "make that change on the host"
        grants, guards = files.grants, files.guards
        mounts = {mount.at: mount.write for mount in files.policy.filesystem.mounts}
        if top := nearest(path, mounts):
            fix = "give its entry in filesystem.mounts `write: true`"
            return None if mounts[top] else (top, "a read-only mount", fix)
        if top := nearest(path, guards.hidden):
            return top, "hidden", on_host
        top = nearest(path, grants.rights)
        if not top or grants.rights[top]:
            return None
        if nearest(top, guards.fixed):
            return top, "trusted by the next run", on_host
        if top in guards.protected:
            name = top.removeprefix(f"{grants.workdir}/")
            return top, "protected", f"{on_host}, or add {name} to filesystem.write"
        return top, "read-only", "write elsewhere, or add the folder to filesystem.write"
