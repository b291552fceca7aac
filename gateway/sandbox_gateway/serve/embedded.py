"""The gateway of a single run, as `link.start_embedded` starts it."""

import gc
import os
import resource
import signal
import socket


def main() -> None:
    gc.disable()  # Imports make no garbage, and the run is waiting.
    import uvloop  # noqa: PLC0415

    from sandbox_certs.authority import Authority  # noqa: PLC0415
    from sandbox_gateway.link.channel import UnixChannel  # noqa: PLC0415
    from sandbox_gateway.link.client import EMBEDDED_FD  # noqa: PLC0415
    from sandbox_gateway.serve.control import files_for, serve_run  # noqa: PLC0415
    from sandbox_gateway.serve.gateway import Gateway  # noqa: PLC0415
    from sandbox_policy.errors import PolicyError  # noqa: PLC0415

    gc.freeze()
    gc.enable()
    # A service manager signals every process of a run. The runner decides when this one ends.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    sock = socket.socket(fileno=EMBEDDED_FD)
    sock.set_inheritable(False)

    async def serve() -> None:
        try:
            gateway = Gateway(Authority.ephemeral())
        except PolicyError:
            with UnixChannel(sock):  # This tells the run.
                raise
        else:
            files_for(gateway.authority, "/etc", False)  # While the run loads its policy.
            await serve_run(gateway, sock)

    uvloop.new_event_loop().run_until_complete(serve())
    os._exit(0)


if __name__ == "__main__":
    main()
