"""Confine a worker that has somewhere to dial, with what it needs and could not get afterwards."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable, Sequence

from sandbox_gateway.link import kernel
from sandbox_gateway.proxy import box
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.serve import bytecode
from sandbox_policy.sealed import Policy

_NAMES_AND_ROOTS = """/etc/resolv.conf /etc/hosts /etc/nsswitch.conf /etc/host.conf /etc/gai.conf
    /etc/ssl/certs /etc/pki/ca-trust /etc/ca-certificates /var/lib/ca-certificates
    /usr/share/ca-certificates /usr/local/share/ca-certificates /run/resolvconf""".split()
_RESOLVERS = "/run/systemd/resolve", "/run/nscd", "/run/avahi-daemon"


def outfit(
    gateway: Gateway,
    policy: Policy,
    inspects: bool,
    files: Sequence[str] = (),
    sockets: Sequence[str] = (),
) -> Callable[[asyncio.AbstractEventLoop], object]:
    """`policy` names the keys. Call the result with the loop, once there is one."""
    bytecode.ensure()
    on_loop = _for_inspecting(gateway, policy) if inspects else lambda: None
    families = [socket.AF_INET, socket.AF_INET6]
    # Unguarded, a Unix socket would reach the user's service manager, which starts programs.
    if sockets or kernel.landlock_abi() >= kernel.GUARDS_SOCKETS:
        families.append(socket.AF_UNIX)
    box.confine([*_for_dialling(), *_RESOLVERS, *files], [*_RESOLVERS, *sockets], families)
    return lambda loop: loop.call_soon(on_loop)


def _for_inspecting(gateway: Gateway, policy: Policy) -> Callable[[], None]:
    from sandbox_gateway.link.shared import approvals_listener  # noqa: PLC0415
    from sandbox_gateway.sandbox import approvals  # noqa: PLC0415
    from sandbox_gateway.serve import porter  # noqa: PLC0415

    end_porter, listener = porter.start(policy), approvals_listener()
    if gateway.policy is None:  # The run kills an embedded gateway, and would orphan the porter.
        gateway.end_porter = end_porter

    def open_approvals() -> None:
        gateway.approvals = approvals.Approvals(listener)

    return open_approvals


def _for_dialling() -> list[str]:
    roots = ssl.get_default_verify_paths()
    named = os.environ.get("SSL_CERT_DIR", "").split(":")
    for folder in tuple(named):  # Its entries may be links to somewhere else.
        with contextlib.suppress(OSError):
            named += [f"{folder}/{name}" for name in os.listdir(folder)]
    named += [os.environ.get(name, "") for name in ("SSL_CERT_FILE", "SANDBOX_GATEWAY_HOSTS")]
    # A rule holds a file and not its name, and resolv.conf gets replaced. But /etc is root's own.
    named += ["/etc"] if os.geteuid() else []
    return [*_NAMES_AND_ROOTS, roots.openssl_cafile, roots.openssl_capath, *named]
