"""One of `serve`'s workers: accept, serve, and drain when told to stop."""

import asyncio
import contextlib
import os
import socket
import ssl
from typing import Any, NamedTuple

from sandbox_gateway.inspect.budget import Ledger
from sandbox_gateway.link.channel import UnixChannel
from sandbox_gateway.link.shared import is_outside, peer_of
from sandbox_gateway.link.wire import LinkError
from sandbox_gateway.sandbox.acceptor import Acceptor
from sandbox_gateway.sandbox.attachment import ATTACHED, Attachment
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.sandbox.log import BatchedLog
from sandbox_gateway.serve.control import serve_run
from sandbox_gateway.serve.counters import Row
from sandbox_gateway.serve.group import Group
from sandbox_gateway.serve.rotation import Chute

LISTEN_ID = "listen"
OWN_ID = "gateway"
_BEAT = 0.5


class Post(NamedTuple):
    """What the parent process makes before it forks, and keeps for the worker's replacement."""

    row: Row
    control: socket.socket
    listen: socket.socket | None
    remote: tuple[socket.socket, ssl.SSLContext] | None
    audit_fd: int | None
    chute: Chute
    listen_ledger: Ledger  # Every worker's --listen clients draw on this one budget.
    listen_tally: int  # And on the bounds and marks in this file.
    drain: float
    counted: bool
    group: Group | None = None


async def work(gateway: Gateway, post: Post, stop: asyncio.Event, hurry: asyncio.Event) -> None:
    assert gateway.policy and gateway.decider
    if post.audit_fd is not None:
        gateway.log = BatchedLog(post.audit_fd, OWN_ID, gateway.policy.digest, must_stay=True)
        post.chute.serve(gateway.log.writer)
    if post.counted:
        gateway.count = post.row.count
    acceptors = [Acceptor(post.control, lambda sock: _serve_local(gateway, post.group, sock))]
    if post.remote:
        from sandbox_gateway.serve.remote import Remotes  # noqa: PLC0415

        acceptors.append(Acceptor(post.remote[0], Remotes(gateway, post.remote[1]).serve))
    if post.listen:
        store = gateway.store or (lambda sandbox: post.listen_ledger)
        tally = gateway.tallies(LISTEN_ID) if gateway.tallies else post.listen_tally
        clients = Attachment(
            gateway, LISTEN_ID, gateway.policy, gateway.decider, store=store, tally=tally
        )
        clients.listen([("proxy", post.listen)])

    while not stop.is_set():
        _report(gateway, post.row)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _BEAT)
    post.row["heartbeat"] = 0

    for acceptor in acceptors:
        acceptor.close()
    drained = asyncio.gather(*(each.session.drain() for each in ATTACHED))
    waits: list[asyncio.Future[Any]] = [drained, asyncio.ensure_future(hurry.wait())]
    await asyncio.wait(waits, timeout=post.drain, return_when=asyncio.FIRST_COMPLETED)
    links = [task for acceptor in acceptors for task in acceptor.tasks]
    for task in links:
        task.cancel()
    await asyncio.gather(*links, return_exceptions=True)
    for attachment in list(ATTACHED):
        attachment.close()
    if close_store := getattr(gateway.store, "close", None):
        await close_store()  # The last refunds must reach Valkey.
    if gateway.log:
        post.row.leave_hash(gateway.log.close())


def _report(gateway: Gateway, row: Row) -> None:
    row["sandboxes"] = sum(each.tell is not None for each in ATTACHED)
    row["connections"] = sum(len(each.session.table.connections) for each in ATTACHED)
    row["audit faults"] = bool(gateway.log and gateway.log.fault())
    row.beat()


async def _serve_local(gateway: Gateway, group: Group | None, sock: socket.socket) -> None:
    if _may_attach(sock, group):
        await (group.serve(gateway, sock, peer_of(sock)[1]) if group else serve_run(gateway, sock))
        return
    with UnixChannel(sock):
        if group:
            raise LinkError(
                f"the gateway serves only the group {group.name}, in its own user namespace",
                "run sandbox-run in that group, outside any container, and with no `hidepid`",
            )
        raise LinkError(
            "the gateway serves only its own user, in its own user namespace",
            "run sandbox-run as the user that started the gateway, and beside it",
        )


def _may_attach(sock: socket.socket, group: Group | None) -> bool:
    """A sandbox that was granted the socket's folder must not attach a policy of its own."""
    pid, uid = peer_of(sock)
    try:
        return (uid in (0, os.geteuid()) or bool(group and group.has(sock))) and is_outside(pid)
    except OSError:
        return False
