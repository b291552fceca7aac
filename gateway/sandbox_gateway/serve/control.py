"""The gateway's side of a run's link."""

import contextlib
import functools
import os
import socket
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from sandbox_certs.authority import Authority
from sandbox_certs.trust import trust_env, trust_files
from sandbox_gateway.link.channel import Channel, UnixChannel
from sandbox_gateway.link.client import EDGE_ADDRESS, PROXY_PORT, SANDBOX_ADDRESS
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.wire import Inbox, LinkError
from sandbox_gateway.sandbox.attachment import Attachment
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_policy.sealed import Policy

if TYPE_CHECKING:
    from sandbox_gateway.link.messages import Attach, Setup

_LISTENER_KINDS = {"proxy", "direct", "loopback", "dns", "stray"}
# Not "[::1]", which stops httpx. A range serves only the clients that read one.
_OWN_SERVERS = (
    f"localhost,127.0.0.1,::1,0.0.0.0,sandbox,ip6-localhost,{SANDBOX_ADDRESS},127.0.0.0/8"
)
_MAX_UNREAD = 1 << 20
LOG_FIX = "free space for the log, or give --audit-log another file"

_Actions = dict[str, Callable[[], None]]  # By the type of message that asks for each.


async def serve_run(
    gateway: Gateway,
    sock: socket.socket,
    inbox: Inbox | None = None,
    screen: "Callable[[Attach, list[int]], None] | None" = None,
) -> None:
    """Serve the run at the other end of a Unix socket until it detaches or dies."""
    channel = UnixChannel(sock)
    channel.inbox = inbox or channel.inbox  # What has been read already.
    with channel, contextlib.ExitStack() as owned:
        can = {"relinks": bool(gateway.policy), "seeks_hidden": "hidden" in gateway.sought}
        can["group"] = screen is not None
        channel.send("hello", private=gateway.private_paths, tally=True, ceilings=True, **can)
        message = cast("Attach", await channel.expect("attach"))
        fds = channel.inbox.fds  # What is left there closes with the channel.
        if screen:
            screen(message, fds)
        kinds = message["listeners"]
        files = sum(bool(message.get(name)) for name in ("audit", "tally", "standing"))
        if len(fds) != len(kinds) + files or not _LISTENER_KINDS.issuperset(kinds):
            raise LinkError(
                "the gateway did not receive the run's listeners",
                "raise the gateway's limit on open files",
            )
        policy, decider = await gateway.admit(message["policy"])
        audit_fd = fds[len(kinds)] if message["audit"] else None
        if gateway.policy and audit_fd is not None and _can_block(audit_fd):
            raise LinkError(
                "a shared gateway writes no run's log to a pipe or terminal, which could stall it",
                "give --audit-log a file",
            )
        standing = None
        if message.get("standing"):
            from sandbox_gateway.sandbox.standing import Standing  # noqa: PLC0415

            standing = owned.enter_context(contextlib.closing(Standing(fds[-1], gateway)))
        attachment = Attachment(
            gateway,
            message["sandbox"],
            policy,
            decider,
            tell=teller(channel),
            audit_fd=audit_fd,
            tally=fds[len(kinds) + message["audit"]] if message.get("tally") else None,
            standing=standing,
            lookout=await gateway.lookout_for(policy, message.get("sought", {})),
        )
        owned.callback(abandon, attachment)

        def listeners() -> list[tuple[str, socket.socket]]:
            return [(kind, socket.socket(fileno=fds.pop(0))) for kind in kinds]

        more: _Actions = {}
        if standing and standing.relinked:  # Nobody is served until the run is listening to us.
            more["hand_over"] = lambda: attachment.resume(listeners())
        else:
            attachment.listen(listeners())
        await converse(gateway, channel, attachment, more, f"{EDGE_ADDRESS}:{PROXY_PORT}")


async def converse(
    gateway: Gateway,
    channel: Channel,
    attachment: Attachment,
    more: _Actions,
    proxy: str,
    etc: str = "/etc",
    resolves: bool = True,
) -> None:
    """Tell a run how to set up its sandbox, then do as it says."""
    if fault := attachment.fault():
        raise LinkError(fault, LOG_FIX)
    policy = attachment.policy
    files = files_for(gateway.authority, etc, bool(policy.network.tunnels))
    setup: Setup = {"env": _environment(policy, proxy, etc, resolves), "files": files}
    if gateway.policy:
        setup["responses"] = gateway.policy.on_violation._asdict()
        setup["writer"] = attachment.writer
    channel.send("attached", **setup)
    actions = {
        "hand_over": attachment.hand_over,
        "cut": attachment.cut,
        "flush": attachment.flush,
        **more,
    }
    while (kind := (await channel.expect(*actions, "detach"))["type"]) != "detach":
        actions[kind]()
        channel.send(kind)
    gateway.end_porter()
    try:
        channel.send("detach", hash=attachment.close())
    except OSError as error:
        raise LinkError(f"the audit log is incomplete ({error.strerror})", LOG_FIX) from None
    await channel.expect()  # The run closes first, once it has read all that we sent.


@functools.lru_cache(maxsize=4)
def files_for(authority: Authority, etc: str, public: bool) -> dict[str, str]:
    files = trust_files(authority.certificate, etc, public)
    return {path: data.hex() for path, data in files.items()}


def teller(channel: Channel) -> Callable[[str, Event], None]:
    told: set[str] = set()

    def tell(kind: str, event: Event) -> None:
        # A run that reads slowly misses events, but never the first violation in a domain.
        first = event.get("violation") and event["domain"] not in told
        if first:
            told.add(event["domain"])
        if first or channel.unsent() < _MAX_UNREAD:
            channel.send(kind, event=event)

    return tell


def abandon(attachment: Attachment) -> None:
    with contextlib.suppress(OSError):  # Nobody is left to tell; the missing closing record shows.
        attachment.close()


def _can_block(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(fd)


def _environment(policy: Policy, proxy: str, etc: str, resolves: bool) -> dict[str, str]:
    """`resolves` says that the sandbox has a stub resolver, for clients that ignore a proxy."""
    host, _, port = proxy.rpartition(":")
    java = " ".join(f"-D{s}.proxyHost={host} -D{s}.proxyPort={port}" for s in ("http", "https"))
    env = trust_env(etc) if resolves else {**trust_env(etc, java), "NODE_USE_ENV_PROXY": "1"}
    for name, value in (
        ("http_proxy", f"http://{proxy}"),
        ("https_proxy", f"http://{proxy}"),
        ("no_proxy", _OWN_SERVERS),
    ):
        env[name] = env[name.upper()] = value
    if policy.inference.backends or policy.network.credentials:
        from sandbox_gateway.inspect.environment import sandbox_env  # noqa: PLC0415

        env |= sandbox_env(policy)
    return env
