"""Find this user's live runs and talk to them. `sandbox_runner.run.control` is the other end."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from sandbox_gateway.link import wire
from sandbox_gateway.link.shared import peer_of
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store
from sandbox_runner.host.peers import is_this_user

_PATIENCE = 10.0
_PATIENCE_FOR_ALL = 3.0
_SEE_PS = "see `sandbox-gateway ps`"


def ids() -> list[str]:
    """By name alone: another user can feign one, which `connect` then refuses."""
    prefix = re.escape(os.fsencode(store.control_address("")[1:]))
    with open("/proc/net/unix", "rb") as table:
        found = re.findall(rb"(?m) @%s([0-9a-f]{12})$" % prefix, table.read())
    return sorted({each.decode() for each in found})


def connect(sandbox: str) -> socket.socket | None:
    """None if it has ended, or is not this user's. BlockingIOError if its queue is full."""
    with suppress(ConnectionError, FileNotFoundError, ProcessLookupError), ExitStack() as undo:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX))
        sock.setblocking(False)
        sock.connect(store.control_address(sandbox))
        if is_this_user(sock):
            undo.pop_all()
            return sock
    return None


def hello(sock: socket.socket, seconds: float) -> wire.Message:
    """Raise TimeoutError if the run is paused, and EOFError if it has ended."""
    sock.settimeout(seconds)
    message = wire.receive(sock)[0]
    sock.settimeout(None)
    return message


def listed() -> Iterator[wire.Message]:
    """What each says of itself."""
    with ExitStack() as stack:
        connected = {}
        for sandbox in ids():
            try:
                if sock := connect(sandbox):
                    connected[sandbox] = stack.enter_context(sock)
            except BlockingIOError:
                yield {"id": sandbox, "state": "paused"}
        deadline = time.monotonic() + _PATIENCE_FOR_ALL
        for sandbox, sock in connected.items():
            known = {"id": sandbox, "pid": peer_of(sock)[0], "state": "running"}
            try:
                with suppress(EOFError):
                    yield known | hello(sock, max(deadline - time.monotonic(), 0.01))
            except TimeoutError:
                yield known | {"state": "paused"}


def resolve(start: str) -> str:
    """The id of the run in the workspace of that name, or else the one id that starts so."""
    if start in store.names(store.WORKSPACES) and start not in ids():
        for each in listed():
            if each.get("workspace") == start:
                return str(each["id"])
        raise SandboxError(f"no run answers in the workspace {start}", _SEE_PS)
    found = [each for each in ids() if start and each.startswith(start.lower())]
    if len(found) > 1:
        raise SandboxError(f"{start} could be any of {', '.join(found)}", "give more of the id")
    if not found:
        raise SandboxError(f"there is no live sandbox {start!r}", _SEE_PS)
    return found[0]


def reach(sandbox: str) -> socket.socket:
    """A connection to a run that is ready for an order."""
    with suppress(EOFError), ExitStack() as undo:
        try:
            if sock := connect(sandbox):
                hello(undo.enter_context(sock), _PATIENCE)
                undo.pop_all()
                return sock
        except (BlockingIOError, TimeoutError):
            fix = "in its own terminal, answer its question or type `fg`"
            raise SandboxError(f"the sandbox {sandbox} is paused", fix) from None
    raise SandboxError(f"the sandbox {sandbox} has ended", _SEE_PS)
