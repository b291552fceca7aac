"""The chain of `serve`'s parent process. Its closing record vouches for every worker's."""

import os
from collections.abc import Sequence

from sandbox_gateway.link.audit.room import shortage
from sandbox_gateway.link.audit.signing import signer
from sandbox_gateway.link.audit.writer import AuditWriter, open_log, release_room
from sandbox_gateway.sandbox.log import note
from sandbox_gateway.serve.control import LOG_FIX
from sandbox_gateway.serve.counters import Row
from sandbox_gateway.serve.processes import say
from sandbox_gateway.serve.rotation import turn_over
from sandbox_gateway.serve.worker import OWN_ID, Post
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Policy


class ParentLog:
    def __init__(self, path: str, key: str | None, posts: Sequence[Post], policy: Policy) -> None:
        fd = posts[0].audit_fd
        self._path, self._posts = path, posts
        self._sign = signer(key) if key else None
        self._writer = None if fd is None else AuditWriter(fd, OWN_ID, policy.digest)
        self._closed: list[str] = []
        if self._writer:
            self._writer.must_stay = True
            self._writer.record(note("start", "the gateway started"))
            if error := self._writer.error:
                raise PolicyError(f"the audit log cannot be written ({error.strerror})", LOG_FIX)

    def ended(self, name: str, row: Row, cause: str | None) -> None:
        self._closed.append(row.take_hash())
        row["heartbeat"] = row["sandboxes"] = row["connections"] = 0
        if cause:
            row["restarts"] += 1
            say(f"{name} {cause}")
            if self._writer:
                self._writer.record(note("worker", f"{name} {cause}"))

    def reopen(self) -> None:
        if not self._writer or not os.path.isfile(f"/proc/self/fd/{self._writer.fd}"):
            say("the policy is sealed, and there is no log file to open again: SIGHUP does nothing")
            return
        try:
            with open(open_log(self._path), "wb") as new:
                shortage(new.fileno())  # The workers count on room for what is under way.
                turn_over(self._writer, new.fileno())
                for post in self._posts:
                    post.chute.send(new.fileno())
            say(f"opened {self._path} again; the policy is sealed, so restart to change that")
        except OSError as error:
            say(f"cannot open {self._path} again ({error.strerror}); the old file stays in use")

    def close(self) -> int:
        try:
            if self._writer:
                last = self._writer.close(*self._closed, sign=self._sign)
                say(f"audit log closed with hash {last}")
                release_room(self._writer.fd, self._path)
        except OSError as error:
            say(f"the audit log is incomplete ({error.strerror})")
            return 1
        return 0
