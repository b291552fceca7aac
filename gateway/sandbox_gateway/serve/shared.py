"""`sandbox-gateway serve`, in the order that it happens.

All that can fail is done once, before the first fork, so the workers share one policy, one CA
and one set of listeners, and a replacement differs in nothing from the worker that died.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import ipaddress
import mimetypes
import os
import re
import resource
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from sandbox_certs.authority import CERT_FILE, KEY_FILE, Authority
from sandbox_certs.memfd import memfd_create
from sandbox_gateway.link import bpf, kernel
from sandbox_gateway.link.audit.writer import open_log
from sandbox_gateway.link.messages import Sought
from sandbox_gateway.link.wire import LinkError
from sandbox_gateway.proxy.box import confine
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.sandbox.shared_budget import WorkersLedger
from sandbox_gateway.serve.counters import Row
from sandbox_gateway.serve.group import BUDGETS_FILE, group_for
from sandbox_gateway.serve.listeners import show, tcp_listeners, unix_listener
from sandbox_gateway.serve.outfit import outfit
from sandbox_gateway.serve.parent_log import ParentLog
from sandbox_gateway.serve.processes import Job, Processes, say
from sandbox_gateway.serve.rotation import Chute
from sandbox_gateway.serve.worker import Post, work
from sandbox_policy.decider import Decider
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import load_policy
from sandbox_policy.logins import login_places
from sandbox_policy.sealed import OnViolation, Policy

_ADMIN = "admin listener"
_NEVER_SHOWN = re.compile("/proc/|/dev/(?!shm/)")
_PARENT = 69  # Bytes. With the rest of its path, a Unix socket's name has 107 at most.
_VALKEY_FILES = "ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"
_GRACE = 5.0  # After the drain, for closing logs.


def serve(
    args: argparse.Namespace, gather: Callable[[Policy], Sought], vouch: Callable[[str], None]
) -> int:
    """`gather` reads what `network.leaks` looks for. `vouch` raises for a base not to be used."""
    _check_flags(args)
    try:
        bpf.libseccomp()  # No worker starts without it.
    except LinkError as error:
        raise PolicyError(error.cause, error.fix) from None
    policy = load_policy(args.policy)
    for base in policy.bases:
        vouch(base)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    sys.setswitchinterval(0.0005)  # A thread that reads one sandbox's body must yield to the rest.
    gateway = Gateway(Authority.create(args.ca_dir) if args.ca_dir else Authority.ephemeral())
    gateway.policy, gateway.decider = policy, Decider(policy)
    asyncio.run(gateway.load_keys(policy))
    if leaks := policy.network.leaks:
        if args.remote and "hidden" in leaks.find:
            cause = "network.leaks cannot read the hidden files of a remote sandbox"
            raise PolicyError(cause, "write `find: [patterns]`, or name canaries", args.policy)
        gateway.sought = gather(policy)
        gateway.lookout = asyncio.run(gateway.lookout_for(policy, gateway.sought))
    if args.valkey:
        from sandbox_gateway.sandbox.valkey import ValkeyStore  # noqa: PLC0415

        gateway.store = store = ValkeyStore(args.valkey)
        gateway.tallies = store.tally
    group = group_for(args, gateway) if args.group else None

    processes = Processes()  # From here on a signal waits, so that we always clean up.
    with contextlib.ExitStack() as stack:

        @functools.cache
        def private_folder() -> str:
            places = os.environ.get("XDG_RUNTIME_DIR", ""), tempfile.gettempdir()
            fits = (p for p in places if os.access(p, os.W_OK) and len(os.fsencode(p)) <= _PARENT)
            parent = next(fits, "/tmp")
            return stack.enter_context(tempfile.TemporaryDirectory("", "sandbox-gateway-", parent))

        address = os.path.abspath(args.socket or os.path.join(private_folder(), "gateway.sock"))
        control = stack.enter_context(unix_listener(address, group.gid if group else None))
        ca_file = Path(args.ca_dir or private_folder(), CERT_FILE)
        if not args.ca_dir:
            ca_file.write_bytes(gateway.authority.ca_pem)
        gateway.private_paths = _private_paths(args, policy, address)

        posts, admin = _posts(args, gateway, control)
        posts = [post._replace(group=group) for post in posts]
        log = ParentLog(args.audit_log, args.audit_key, posts, policy)
        gc.freeze()  # So that a collection in a worker does not copy the shared pages.
        for number, post in enumerate(posts, 1):
            name = f"worker {number}"
            ended = functools.partial(log.ended, name, post.row)
            unused = [*_sockets(posts) - _sockets([post]), *([admin] if admin else [])]
            box = functools.partial(_confine_worker, gateway, policy, args.valkey)
            processes.start(Job(name, functools.partial(work, gateway, post), ended, unused, box))
        if admin:
            processes.start(_admin_job(admin, posts, log))
        _announce(args, policy, posts[0], admin, ca_file)
        print(f"{address}\n", end="", flush=True)  # One write: the log may share stdout.

        processes.run(log.reopen)
        say("draining")
        for sock in _sockets(posts):  # Our copies would keep the ports open, unanswered.
            sock.close()
        processes.stop(lambda name: name != _ADMIN, args.drain + _GRACE)
        processes.stop(lambda name: name == _ADMIN, _GRACE)
        return log.close()


def _check_flags(args: argparse.Namespace) -> None:
    if bool(args.remote) != bool(args.client_ca):
        raise PolicyError("--remote and --client-ca go together", "give both, or neither")
    if args.audit_key and not args.audit_log:
        raise PolicyError("--audit-key has no log to sign", "add --audit-log F")
    if args.group and not (args.socket and args.ca_dir):  # Or each run would hold the CA's key.
        raise PolicyError("--group needs a fixed socket and CA", "add --socket PATH and --ca-dir D")
    if args.state_dir and (args.valkey or not args.group):
        raise PolicyError("--state-dir is for --group without --valkey", "leave it out")
    if args.remote and not args.ca_dir:
        raise PolicyError("remote sandboxes must know the gateway's CA", "add --ca-dir D")
    if args.remote and args.workers > 1:
        raise PolicyError(
            "a remote sandbox's connections must all reach one worker",
            "drop --workers, and run more replicas instead",
        )


def _private_paths(args: argparse.Namespace, policy: Policy, address: str) -> list[str]:
    paths = [
        address,
        args.policy,
        *policy.bases,
        args.audit_log,
        args.audit_key,
        *(key.file for key in policy.keys),
        *(place for key in policy.keys for place in login_places(key)),
    ]
    paths.append(args.ca_dir and os.path.join(args.ca_dir, KEY_FILE))
    paths.append(args.state_dir and os.path.join(args.state_dir, BUDGETS_FILE))
    real = [os.path.realpath(path) for path in paths if path]
    return [path for path in real if not _NEVER_SHOWN.match(path)]


def _posts(
    args: argparse.Namespace, gateway: Gateway, control: socket.socket
) -> tuple[list[Post], socket.socket | None]:
    listen = tcp_listeners("--listen", args.listen, args.workers) if args.listen else []
    admin = tcp_listeners("--admin", args.admin) if args.admin else []
    remote = None
    if args.remote:
        from sandbox_gateway.serve.remote import remote_context  # noqa: PLC0415

        context = remote_context(gateway.authority, args.client_ca)
        remote = tcp_listeners("--remote", args.remote)[0], context
    for sock in [*listen, *admin, *(remote[:1] if remote else ())]:
        gateway.dialer.own_ports.add(sock.getsockname()[1])
    if listen and gateway.policy:
        gateway.dialer.check(gateway.policy)
    audit_fd = open_log(args.audit_log) if args.audit_log else None
    ledger, tally = WorkersLedger(), memfd_create("tally")
    each: list[socket.socket | None] = [*listen] or [None] * args.workers
    posts = [
        Post(
            Row(), control, sock, remote, audit_fd, Chute(), ledger, tally, args.drain, bool(admin)
        )
        for sock in each
    ]
    return posts, admin[0] if admin else None


def _sockets(posts: list[Post]) -> set[socket.socket]:
    groups = [
        (post.control, post.listen, post.remote[0] if post.remote else None) for post in posts
    ]
    return {sock for group in groups for sock in group if sock}


def _admin_job(listener: socket.socket, posts: list[Post], log: ParentLog) -> Job:
    async def main(stop: asyncio.Event, hurry: asyncio.Event) -> None:
        from sandbox_gateway.serve.admin import serve_admin  # aiohttp, in this process alone.  # noqa: PLC0415

        await serve_admin(listener, [post.row for post in posts], stop)

    def box() -> None:
        mimetypes.init()  # aiohttp would read these files as it is imported.
        confine()

    return Job(_ADMIN, main, functools.partial(log.ended, _ADMIN, Row()), _sockets(posts), box)


def _confine_worker(
    gateway: Gateway, policy: Policy, valkey: str | None
) -> Callable[[asyncio.AbstractEventLoop], object]:
    store = urlsplit(valkey or "")
    files = [value for name, value in parse_qsl(store.query) if name in _VALKEY_FILES]
    sockets = [os.path.dirname(unquote(store.path))] if store.scheme == "unix" else []
    # /proc tells a run from a sandbox that poses as one.
    return outfit(gateway, policy, True, ["/proc", "/etc/passwd", *files], sockets)


def _announce(
    args: argparse.Namespace, policy: Policy, post: Post, admin: socket.socket | None, ca_file: Path
) -> None:
    say(f"policy {policy.digest}, {args.workers} worker{'s' * (args.workers > 1)}")
    say(f"CA certificate in {ca_file}")
    if post.listen:
        say(f"proxy on {show(post.listen)}")
        if not ipaddress.ip_address(post.listen.getsockname()[0]).is_loopback:
            say("warning: whoever can reach that port can make the requests that the policy allows")
        if policy.on_violation != OnViolation():
            say("warning: on-violation does not apply to --listen clients; theirs are only logged")
    if post.remote:
        say(f"remote sandboxes on {show(post.remote[0])}")
    if admin:
        say(f"admin on {show(admin)}")
    for tunnel in policy.network.tunnels:
        say(f"tunnel to {tunnel.host}:{tunnel.port}: its traffic is not inspected")
    if not (landlock := kernel.landlock_abi()):
        say("weaker on this host: with no Landlock, the workers can read your files")
    if landlock < kernel.GUARDS_SOCKETS and (args.valkey or "").startswith("unix:"):
        say("weaker on this host: to reach Valkey, the workers can reach all your Unix sockets")
    if not args.socket:
        say("no --socket: a live sandbox will not find this gateway again after a restart")
    if not args.audit_log:
        say("no --audit-log: only the logs of the runs themselves are kept")
