"""`serve --group`: which other users may link, and what must be out of their reach first."""

import argparse
import asyncio
import contextlib
import ctypes
import grp
import os
import pwd
import socket
import stat
import struct
from typing import NamedTuple

from sandbox_certs.authority import KEY_FILE
from sandbox_gateway.link import kernel
from sandbox_gateway.link.shared import is_given_to
from sandbox_gateway.sandbox.daily_budget import Days, DaysFile
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.sandbox.member import Member
from sandbox_gateway.serve.control import serve_run
from sandbox_gateway.serve.processes import say
from sandbox_policy.errors import PolicyError
from sandbox_policy.logins import login_places
from sandbox_policy.paths import ancestors

BUDGETS_FILE = "budgets"
_SO_PEERGROUPS, _MOST_GROUPS = 59, 65536


class Group(NamedTuple):
    name: str
    gid: int
    days: Days

    def has(self, sock: socket.socket) -> bool:
        """By the groups that the peer's process had when it connected."""
        _, _, gid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        # Python's own `getsockopt` has room for only 256.
        groups = (ctypes.c_uint32 * _MOST_GROUPS)()
        size = ctypes.c_uint32(ctypes.sizeof(groups))
        option = socket.SOL_SOCKET, _SO_PEERGROUPS
        kernel.call("getsockopt", sock.fileno(), *option, groups, ctypes.byref(size))
        return self.gid in (gid, *groups[: size.value // 4])

    async def serve(self, gateway: Gateway, sock: socket.socket, uid: int) -> None:
        name = await asyncio.to_thread(_name_of, uid)
        with contextlib.closing(Member(gateway, self.days, uid, name)) as member:
            await serve_run(member, sock, screen=member.screen)


def group_for(args: argparse.Namespace, gateway: Gateway) -> Group:
    """Raises PolicyError unless the group can be served safely."""
    assert gateway.policy
    gid = _gid_of(args.group)
    if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
        raise PolicyError(
            f"this user is not in the group {args.group}, so it cannot give the socket to it",
            "add it, as `SupplementaryGroups=` does in a systemd unit",
        )
    if os.geteuid() and not is_given_to(os.path.abspath(args.socket), os.geteuid()):
        raise PolicyError(
            f"other users' runs would not trust a gateway at {args.socket}",
            "have root give this user the folder /run/sandbox-gateway, and put --socket in it",
        )
    budgets = args.state_dir and os.path.join(args.state_dir, BUDGETS_FILE)
    secrets = [os.path.join(args.ca_dir, KEY_FILE), args.audit_key, args.audit_log, budgets]
    for path in filter(None, [*secrets, *(key.file for key in gateway.policy.keys)]):
        _refuse_open(path, gid, 0o6, "read or write", "chmod 600")
    logins = [place for key in gateway.policy.keys for place in login_places(key)]
    trusted = [args.policy, *gateway.policy.bases, args.ca_dir, args.state_dir, *logins]
    for path in filter(None, trusted):
        _refuse_open(path, gid, 0o2, "write", "chmod go-w")
    # Whoever can write a folder can put another file in it, such as a policy with a key command.
    for path in filter(None, [*trusted, *secrets, *(key.file for key in gateway.policy.keys)]):
        for folder in {*ancestors(os.path.abspath(path)), *ancestors(os.path.realpath(path))}:
            if os.path.isdir(folder) and not os.stat(folder).st_mode & stat.S_ISVTX:
                _refuse_open(folder, gid, 0o2, "write", "chmod go-w")
    if store := gateway.store:
        return Group(args.group, gid, lambda uid, day: store(f"user:{uid}:{day}"))
    if not budgets:
        say("no --state-dir: a restart gives each user a new budget for the day")
    return Group(args.group, gid, DaysFile(budgets))


def _gid_of(name: str) -> int:
    with contextlib.suppress(KeyError):
        return grp.getgrnam(name).gr_gid
    if name.isascii() and name.isdigit() and int(name) < 0xFFFFFFFF:
        return int(name)
    raise PolicyError(f"there is no group {name}", "make it with groupadd, or give its number")


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _refuse_open(path: str, gid: int, rights: int, verb: str, fix: str) -> None:
    with contextlib.suppress(OSError):  # Whatever opens it reports that.
        status = os.stat(path)
        granted = status.st_mode | (status.st_mode >> 3 if status.st_gid == gid else 0)
        if granted & rights and (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise PolicyError(f"the group's users may {verb} {path}", f"{fix} {path}")
