"""The gateway of a single run, as `link.start_embedded` starts it."""

import contextlib
import gc
import os
import resource
import signal
import socket


def main() -> None:
    gc.disable()  # Imports make no garbage, and the run is waiting.
    import uvloop  # noqa: PLC0415

    from sandbox_certs.authority import Authority  # noqa: PLC0415
    from sandbox_gateway.link import wire  # noqa: PLC0415
    from sandbox_gateway.link.client import EMBEDDED_FD  # noqa: PLC0415
    from sandbox_gateway.proxy.box import confine  # noqa: PLC0415
    from sandbox_gateway.sandbox.gateway import Gateway, compile_policy  # noqa: PLC0415
    from sandbox_gateway.serve.control import files_for, serve_run  # noqa: PLC0415
    from sandbox_policy.ceiling import Bounded  # noqa: PLC0415
    from sandbox_policy.errors import PolicyError  # noqa: PLC0415

    gc.freeze()
    gc.enable()
    # A service manager signals every process of a run. The runner decides when this one ends.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    sock = socket.socket(fileno=EMBEDDED_FD)
    sock.set_inheritable(False)

    gateway = Gateway(Authority.ephemeral())
    files_for(gateway.authority, "/etc", False)  # While the run loads its policy.
    inbox, on_loop, policy = wire.Inbox(), None, None
    with contextlib.suppress(OSError, KeyError, PolicyError, wire.LinkError):  # `serve_run` tells.
        while (attach := inbox.take(peek=True)) is None:
            if not inbox.receive(sock):
                os._exit(0)
        policy, decider = compile_policy(attach["policy"])
    try:
        inspects = bool(policy and (Bounded(decider).needs_inspector() or policy.keys))
        if policy and (decider.ports or inspects):
            from sandbox_gateway.serve.outfit import outfit  # noqa: PLC0415

            on_loop = outfit(gateway, policy, inspects)
        else:
            confine()
    except wire.LinkError as error:
        sock.sendall(wire.encode("error", cause=error.cause, fix=error.fix))
        os._exit(1)
    loop = uvloop.new_event_loop()
    if on_loop:
        on_loop(loop)
    loop.run_until_complete(serve_run(gateway, sock, inbox))
    os._exit(0)


if __name__ == "__main__":
    main()
