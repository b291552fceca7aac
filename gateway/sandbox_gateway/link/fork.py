"""Start an embedded gateway as a copy of `sandbox-run`, which spares it a third of its imports."""

import contextlib
import importlib
import os
import signal
import site
import socket
import sys

from sandbox_gateway.link import client, kernel

_HARMLESS = {"PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "PYTHON_VERSION", "PYTHON_SHA256"}


def fork_embedded() -> client.Link:
    """As `start_embedded`, for a process that has one thread and has read nothing yet."""
    settings = {name for name in os.environ if name.startswith("PYTHON")} - _HARMLESS
    if settings or (site.ENABLE_USER_SITE and site.USER_SITE in sys.path):
        return client.start_embedded()  # These must not choose the gateway's code.
    import sandbox_policy.sealed  # noqa: F401, PLC0415  (Once, for both.)

    ours, theirs = socket.socketpair()
    with theirs:
        if (pid := os.fork()) == 0:
            try:
                _as_if_started(theirs.fileno())
                importlib.import_module(client.EMBEDDED).main()
            except Exception:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
    return client.Link(ours, pid)


def _as_if_started(link: int) -> None:
    os.setsid()
    kernel.call("prctl", 15, "sandbox-gateway", 0, 0, 0)  # PR_SET_NAME
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(link, client.EMBEDDED_FD)
    os.set_inheritable(client.EMBEDDED_FD, True)
    for number, mode in enumerate((os.O_RDONLY, os.O_WRONLY)):
        os.dup2(os.open(os.devnull, mode), number)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # That of the listing.
            if fd > client.EMBEDDED_FD and not os.get_inheritable(fd):
                os.close(fd)
    sys.dont_write_bytecode = False
    if not sys.flags.safe_path:
        del sys.path[0]  # The script's folder.
