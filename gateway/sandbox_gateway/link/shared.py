"""A link to a shared gateway. It may come back, so the run keeps copies of what it attached."""

from __future__ import annotations

import os
import re
import socket
import stat
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.link import wire
from sandbox_gateway.link.client import Link
from sandbox_gateway.link.wire import LinkError, Stopped, Unreachable

if TYPE_CHECKING:
    from sandbox_gateway.link.messages import Attach

APPROVALS = "sandbox-gateway/approvals/"
_GIVEN = re.compile(r"/run/sandbox-gateway(-[^/]+)?")


class SharedLink(Link):
    def __init__(self, sock: socket.socket, address: str) -> None:
        super().__init__(sock)
        self._address = address
        self._unproven = True  # Until the first byte shows who serves it.
        self._kept: tuple[Attach, list[int]] | None = None  # For the next link, with descriptors.

    def _attach(self, message: Attach, fds: list[int]) -> None:
        hello = self._reply("hello", keep=True)
        if '"ceilings":[' in message["policy"] and not hello.get("ceilings"):
            cause = f"the gateway at {self._address} is too old to enforce this run's ceiling"
            raise LinkError(cause, wire.SAME_RELEASE)
        if message.get("tally") and not hello.get("tally"):  # Nor can it read `send=` or `marks=`.
            message["tally"], fds = False, fds[:-1]
        if hello.get("relinks"):
            fds = [*map(os.dup, fds)]
            if hello.get("tally") and not message.get("tally"):  # The next link will need it.
                message["tally"] = True
                fds.append(memfd_create("tally"))
            message["standing"] = True
            fds.append(memfd_create("standing", sealable=True))
            if hello.get("group"):  # The socket is ours, so only this user finds and trusts it.
                message["approvals"] = True
                fds.append(approvals_listener().detach())
            self._kept = message, fds
        super()._attach(message, fds)

    @property
    def can_relink(self) -> bool:
        return self._kept is not None and isinstance(self._error, Stopped)

    def reconnect(self) -> SharedLink:
        return connect(self._address)

    def attach_as(self, lost: SharedLink) -> None:
        """Attach the sandbox that `lost` had, exactly as it did."""
        assert lost._kept
        if not (hello := self._reply("hello", keep=True)).get("relinks"):
            raise LinkError("this gateway cannot take over a live sandbox", wire.SAME_RELEASE)
        if bool(hello.get("group")) != lost._kept[0].get("approvals", False):
            raise LinkError("the gateway's --group has changed", "start the sandbox again")
        message, fds = self._kept = lost._kept[0], [*map(os.dup, lost._kept[1])]
        self._send("attach", message, fds)

    def listeners(self) -> Iterator[socket.socket]:
        """Those that are kept for the next link, each on loan. None blocks."""
        assert self._kept
        for fd in self._kept[1][: len(self._kept[0]["listeners"])]:
            with socket.socket(fileno=os.dup(fd)) as sock:
                sock.setblocking(False)
                yield sock

    def let_go(self) -> None:
        kept, self._kept = self._kept, None
        for fd in kept[1] if kept else ():
            os.close(fd)

    def _receive(self) -> bool:
        if self._unproven:
            self._check_sender()
        return super()._receive()

    def _check_sender(self) -> None:
        """A command can bind the path that a gateway has left, and it is the same user.

        The sender is asked about, not the listener, whose pid may be another process's by now.
        """
        data, extras, _, _ = self._sock.recvmsg(1, socket.CMSG_SPACE(12), socket.MSG_PEEK)
        if data and not is_outside(struct.unpack("iII", extras[0][2])[0]):
            raise LinkError(
                f"{self._address} is served from another user namespace, such as a sandbox's",
                "start the gateway beside sandbox-run, with --socket where no sandbox can write",
            )
        self._unproven = False


def connect(address: str) -> SharedLink:
    """Reach the gateway at `address`, as `sandbox-gateway serve` printed it."""
    sock = socket.socket(socket.AF_UNIX)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    path = address.removeprefix("unix:")
    try:
        sock.connect(path)
    except OSError as error:
        sock.close()
        fix = (
            "start `sandbox-gateway serve` as this user, and pass the socket's path that it prints"
        )
        if isinstance(error, PermissionError):
            fix = "join the group that the socket belongs to, and log in again"
        elif path.startswith("/run/sandbox-gateway"):  # A ceiling may allow no other gateway.
            fix = "this machine's shared gateway is down: have its administrator start it"
        cause = f"cannot reach the gateway at {address}: {error.strerror or error}"
        raise Unreachable(cause, fix) from None
    owner = peer_of(sock)[1]
    if owner not in (0, os.geteuid()) and os.geteuid() != 0 and not is_given_to(path, owner):
        sock.close()
        raise LinkError(
            f"{address} belongs to another user, to whom root has not given /run/sandbox-gateway",
            "start a gateway as this user, or use one whose socket is in that folder",
        )
    return SharedLink(sock, address)


def is_given_to(path: str, uid: int) -> bool:
    """Whether root has named `uid` as a gateway for others, by giving it the socket's folder.

    A gateway sees all that a sandbox sends, so to own some folder, or to bind first, is not enough.
    """
    folder = os.path.dirname(os.path.abspath(path))
    if not _GIVEN.fullmatch(folder):
        return False
    try:
        above, own = os.stat("/run"), os.lstat(folder)
    except OSError:
        return False
    only_roots = above.st_uid == 0 and not above.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return only_roots and stat.S_ISDIR(own.st_mode) and own.st_uid == uid


def approvals_listener() -> socket.socket:
    """Where this user's answers are taken. A worker makes its own before it is confined."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{APPROVALS}{os.geteuid()}/{os.urandom(8).hex()}")
    listener.listen()
    return listener


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def is_outside(pid: int) -> bool:
    """Whether a peer is in our user namespace, and so in no sandbox. OSError if it has gone."""
    if pid == 0:  # It is outside our pid namespace, so it is in none of our sandboxes.
        return True
    with open(f"/proc/{pid}/uid_map", "rb") as theirs, open("/proc/self/uid_map", "rb") as ours:
        return theirs.read() == ours.read()
