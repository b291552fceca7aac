"""The host's sockets on which `serve` listens."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

from sandbox_policy.errors import PolicyError

_BACKLOG = 4096


def tcp_listeners(flag: str, address: tuple[str, int], count: int = 1) -> list[socket.socket]:
    """`count` sockets on one port, between which the kernel spreads connections evenly."""
    try:
        family, _, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        # First without SO_REUSEPORT, or a second gateway would quietly take half the clients.
        alone = socket.create_server(where, family=family, backlog=_BACKLOG)
        if count == 1:
            return [alone]
        with alone:
            where = alone.getsockname()
        return [
            socket.create_server(where, family=family, backlog=_BACKLOG, reuse_port=True)
            for _ in range(count)
        ]
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise PolicyError(
            f"cannot listen on {address[0]}:{address[1]}: {cause}",
            f"give {flag} an address of this machine and a free port",
        ) from None


def show(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def unix_listener(path: str, gid: int | None = None) -> Iterator[socket.socket]:
    """Only this user and the group `gid` can reach it. A killed gateway's is replaced."""
    with socket.socket(socket.AF_UNIX) as listener:
        umask = os.umask(0o177)
        try:
            if _is_stale(path):
                os.unlink(path)
            listener.bind(path)
            if gid is not None:
                os.chown(path, -1, gid)
                os.chmod(path, 0o660)
        except OSError as error:
            raise PolicyError(
                f"cannot listen on {path}: {error.strerror or error}",
                "stop the gateway that uses it, or give --socket a short path that is free",
            ) from None
        finally:
            os.umask(umask)
        listener.listen(_BACKLOG)
        try:
            yield listener
        finally:
            listener.close()
            with contextlib.suppress(OSError):
                if _is_stale(path):  # A new gateway may have taken the path during our drain.
                    os.unlink(path)


def _is_stale(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return stat.S_ISSOCK(os.lstat(path).st_mode)
        except FileNotFoundError:
            pass
    return False
