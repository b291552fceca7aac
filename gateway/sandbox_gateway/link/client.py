"""A run's side of its link to a gateway, embedded, shared or remote. Standard library only.

    link = start_embedded()                  # or shared.connect(address)
    sockets = {l: open_listener(l) for l in listeners_for(policy)}    # each in its namespace
    link.attach(sandbox_id, policy, sockets, audit_fd)
    setup = link.attached()                  # variables and trust files; probes may run now
    link.hand_over()                         # from here on, requests go upstream
    link.refusals()                          # whenever `link` is readable
    closing_hash = link.detach()
    link.close()

Closing the link, or dying, drops the listeners and every connection made through them.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from sandbox_gateway.link import wire
from sandbox_gateway.link.spawn import spawn_in_session
from sandbox_gateway.link.wire import LinkError as LinkError
from sandbox_gateway.link.wire import Message, Stopped, Unreachable

if TYPE_CHECKING:
    from sandbox_gateway.link.events import Event
    from sandbox_gateway.link.messages import Attach, RemoteAttach, Setup, Sought
    from sandbox_policy.sealed import Policy

EDGE_ADDRESS = "198.18.0.1"
SANDBOX_ADDRESS = "198.18.0.2"
PROXY_PORT = 3128
DNS_PORT = 53
EMBEDDED, EMBEDDED_FD = "sandbox_gateway.serve.embedded", 3

# A remote gateway has one TLS port. The protocol that a client names says what it wants there.
REMOTE_NAME = "sandbox-gateway.invalid"
LINK_PROTOCOL, PROXY_PROTOCOL = "sandbox-link/1", "sandbox-proxy/1"
SERVED = b"+"  # The gateway's first byte on a proxy connection that it will serve.

_ETH_P_IP = 0x0800
_LOST = "start the gateway again, then the sandbox"


class Listener(NamedTuple):
    kind: Literal["proxy", "direct", "loopback", "dns", "stray"]
    namespace: Literal["edge", "sandbox"]
    port: int


class Attached(NamedTuple):
    env: dict[str, str]  # Proxy, trust, base-URL and placeholder variables.
    files: dict[str, bytes]  # By absolute path, all under /etc.


def listeners_for(policy: Policy) -> list[Listener]:
    """The sockets that a run makes for its gateway."""
    from sandbox_policy.ports import policy_ports  # noqa: PLC0415

    ports, loopback_ports = policy_ports(policy)
    # 80 and 443 always listen, so that a refusal there can say why.
    direct = sorted({80, 443, *ports} - {PROXY_PORT})
    return [
        Listener("proxy", "edge", PROXY_PORT),
        Listener("dns", "edge", DNS_PORT),
        Listener("stray", "edge", 0),
        *(Listener("direct", "edge", port) for port in direct),
        *(Listener("loopback", "sandbox", port) for port in sorted(loopback_ports)),
    ]


def open_listener(listener: Listener) -> socket.socket:
    """Make one socket. Call it in the listener's network namespace, with capabilities there."""
    if listener.kind == "stray":
        return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_IP))
    if listener.kind == "dns":
        sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        sock.bind((EDGE_ADDRESS, listener.port))
        return sock
    sock = socket.socket()
    sock.bind(("127.0.0.1" if listener.kind == "loopback" else "0.0.0.0", listener.port))
    sock.listen(1024)
    return sock


class Link:
    """Use it from one thread at a time. Every method but `close` may raise LinkError."""

    def __init__(self, sock: socket.socket, pid: int | None = None) -> None:
        self.pid = pid  # Of an embedded gateway.
        self.writer = ""  # The id of a shared gateway's chain in the run's log.
        self.spent = [0, 0]  # Tokens and requests, as a remote gateway last said.
        self.patience = 60.0
        self.lost = "the gateway has stopped", _LOST  # What a hang-up means, and its fix.
        self._sock = sock
        self._inbox = wire.Inbox()
        self._refusals: list[Event] = []
        self._waiting: list[Event] = []
        self._replies: dict[str, Message] = {}
        self._responses: dict[str, str] = {}
        self._error: LinkError | None = None

    def fileno(self) -> int:
        return self._sock.fileno()

    def private_paths(self) -> list[str]:
        """The gateway's own files (CA key, policy, log, socket), to keep out of the sandbox."""
        return [] if self.pid else list(self._reply("hello", keep=True)["private"])

    def seeks_hidden(self) -> bool:
        """Whether the gateway's ceiling looks for the secrets of the files that a run hides."""
        return not self.pid and bool(self._reply("hello", keep=True).get("seeks_hidden"))

    def attach(
        self,
        sandbox: str,
        policy: Policy,
        listeners: Mapping[Listener, socket.socket | int],
        audit_fd: int | None = None,
        tally_fd: int | None = None,
        sought: Sought | None = None,
    ) -> None:
        """Hand everything over without waiting. Close your copies of the listeners afterwards."""
        from sandbox_policy.sealed import to_json  # noqa: PLC0415

        fds = [sock if isinstance(sock, int) else sock.fileno() for sock in listeners.values()]
        message: Attach = {
            "sandbox": sandbox,
            "policy": to_json(policy),
            "listeners": [listener.kind for listener in listeners],
            "audit": audit_fd is not None,
            "tally": tally_fd is not None,
            "sought": sought or {},
        }
        fds += [fd for fd in (audit_fd, tally_fd) if fd is not None]
        self._attach(message, fds)

    def _attach(self, message: Attach, fds: list[int]) -> None:
        self._send("attach", message, fds)

    @property
    def can_relink(self) -> bool:
        return False

    def let_go(self) -> None:
        """There will be no next link, so let clients fail at once."""

    def attach_remote(self, message: RemoteAttach) -> None:
        self._send("attach", message)

    def attached(self) -> Attached:
        reply = cast("Setup", self._reply("attached"))
        files = {path: bytes.fromhex(data) for path, data in reply["files"].items()}
        self._responses = reply.get("responses", {})
        self.writer = reply.get("writer", "")
        return Attached(reply["env"], files)

    def under_ceiling(self, event: Event) -> Event:
        """An event of the run's own, with the `response` that the gateway's ceiling demands."""
        response = self._responses.get(event.get("domain", ""), "log")
        if event.get("violation") and response != "log":
            return event | {"response": response}
        return event

    def hand_over(self) -> None:
        """End the probe phase. No probe's connection or packet counts against the command."""
        self._call("hand_over")

    def cut(self) -> None:
        """Drop every connection and refuse all that follow."""
        self._call("cut")

    def flush(self) -> None:
        """Return once all that has happened so far is in the log and in `refusals`."""
        self._call("flush")

    def detach(self) -> str:
        """End the session. Returns the closing hash of the gateway's chain, or "" with no log."""
        return str(self._call("detach")["hash"])

    def refusals(self) -> list[Event]:
        """The refusal events that have arrived. It never blocks.

        Call it after the methods above too: they keep the events that come while they wait.
        """
        while not self._error and self._read(0):
            pass
        if self._error and not self._refusals:
            raise self._error
        events, self._refusals = self._refusals, []
        return events

    def waiting(self) -> list[Event]:
        """New requests that wait for approval (`approval`, `method`, `url`), once read."""
        events, self._waiting = self._waiting, []
        return events

    def hang_up(self) -> None:
        """End the link for both sides, and wake a thread that waits on it."""
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._sock.close()
        self.let_go()
        pid, self.pid = self.pid, None
        with contextlib.suppress(ChildProcessError):  # Our host program may reap for itself.
            if pid and not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGKILL)  # After `detach` it has nothing left to write.
                os.waitpid(pid, 0)

    def _call(self, kind: str) -> Message:
        self._send(kind, {})
        return self._reply(kind)

    def _send(self, kind: str, fields: Mapping[str, object], fds: Sequence[int] = ()) -> None:
        try:
            wire.send(self._sock, {"v": wire.VERSION, "type": kind, **fields}, fds)
        except OSError:
            while not self._error and self._read(0):  # It may have said why before it closed.
                pass
            self._error = self._error or Stopped(*self.lost)
            raise self._error from None

    def _reply(self, kind: str, keep: bool = False) -> Message:
        deadline = time.monotonic() + self.patience
        while kind not in self._replies:
            if self._error:
                raise self._error
            if not self._read(max(0.0, deadline - time.monotonic())):
                raise Unreachable(f"the gateway did not answer within {self.patience:.0f} s", _LOST)
        return self._replies[kind] if keep else self._replies.pop(kind)

    def _receive(self) -> bool:
        return self._inbox.receive(self._sock)

    def _read(self, timeout: float) -> bool:
        """Take in what arrives within `timeout`. False if nothing does."""
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        if not poller.poll(timeout * 1000):
            return False
        try:
            alive = self._receive()
        except LinkError as error:
            self._error = error
            return True
        except OSError:
            alive = False
        try:
            while (message := self._inbox.next()) is not None:
                if message["type"] == "error":
                    kind = Stopped if message.get("stopped") else LinkError
                    raise kind(message["cause"], message["fix"])
                if message["type"] == "refusal":
                    self._refusals.append(message["event"])
                elif message["type"] == "waiting":
                    self._waiting = [*self._waiting[-99:], message["event"]]
                elif message["type"] == "spent":
                    self.spent = message["spent"]
                    with contextlib.suppress(OSError):  # The next read finds that out.
                        self._sock.sendall(wire.encode("noted"), socket.MSG_NOSIGNAL)
                else:
                    self._replies[message["type"]] = message
            if not alive:
                raise Stopped(*self.lost)
        except LinkError as error:
            self._error = error
        return True


def start_embedded() -> Link:
    """Start a gateway for one sandbox and return at once. It ends when the link closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        pid = spawn_in_session(  # Ctrl-C is for the command.
            sys.executable,
            [sys.executable, "-I", "-m", EMBEDDED],
            os.environ,
            [
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), EMBEDDED_FD),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
        )
    return Link(ours, pid)
