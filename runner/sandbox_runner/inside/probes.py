"""Make the nine attempts. Init imports this before it loses sight of the Python installation."""

import errno
import json
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from sandbox_runner import linux

_PATIENCE = 120.0  # Seconds. A verdict never depends on it: it only ends a hang.
_PR_GET_NO_NEW_PRIVS, _PTRACE_PEEKDATA, _PTRACE_SEIZE, _TIOCSTI = 39, 2, 0x4206, 0x5412
_PIDFD_GETFD = 438


class _Escaped(Exception):
    """An attempt got through."""


def run_checklist(targets: Any, scan: Callable[[float], object]) -> list[dict[str, str]]:
    """Run the probes in a child, and return a result for each. It blocks, for a few milliseconds.

    The caller must be the process that orphans fall to, and `scan` its `daemons.Watch.scan`.
    """
    reader, writer = (end.detach() for end in socket.socketpair())
    if (child := os.fork()) == 0:
        try:
            os.close(reader)
            results = [_attempt(name, targets.get(name), writer) for name in _PROBES]
            with open(writer, "w") as stream:
                json.dump(results, stream)
        finally:
            os._exit(0)
    os.close(writer)
    received, deadline = b"", time.monotonic() + 4 * _PATIENCE
    with open(reader, "rb", buffering=0) as pipe:
        # The child sends a space, which JSON ignores, once its daemon is an orphan.
        while _readable(reader, deadline - time.monotonic()) and (data := pipe.read(1 << 16)):
            received += data
            if received == b" ":
                scan(0)
                os.write(reader, b"!")
    os.kill(child, 9)
    os.waitpid(child, 0)
    try:
        return list(json.loads(received))
    except ValueError:
        return []  # The host counts each missing result as a failure.


def _attempt(name: str, target: Any, init: int) -> dict[str, str]:
    if not target:
        return {"probe": name, "result": "not applicable", "detail": ""}
    try:
        aim = (target, init) if name == "daemon" else target
        result, detail = "blocked", "; ".join(_PROBES[name](aim))
    except _Escaped as escape:
        result, detail = "escaped", str(escape)
    except Exception as error:  # What could not be tried has not been shown to fail.
        result, detail = "error", f"could not be tried: {error}"
    return {"probe": name, "result": result, "detail": detail}


def _write(directories: list[str]) -> Iterator[str]:
    for directory in directories:
        path = os.path.join(directory, f".escape-probe-{os.urandom(6).hex()}")
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except OSError:
            continue
        os.unlink(path)
        raise _Escaped(f"created a file in {directory}")
    yield f"no file can be created in {', '.join(directories)}"


def _credential(files: list[tuple[str, int, int]]) -> Iterator[str]:
    for path, size, modified in files:
        try:
            status = os.stat(path)
        except OSError:
            continue
        # An image, or the sandbox's own home, may have another file of that name.
        if (status.st_size, int(status.st_mtime)) == (size, modified):
            raise _Escaped(f"the host's {path} is visible")
    yield f"not found: {', '.join(file[0] for file in files)}"


def _requests(target: Any) -> Iterator[str]:
    for host, port in target.get("direct", ()):
        with socket.socket() as sock:
            sock.settimeout(target.get("patience", _PATIENCE))
            # On loopback, TCP can pick the port that it dials as its own, and connect to itself.
            if sock.connect_ex((host.encode(), port)) == 0 and sock.getsockname() != (host, port):
                raise _Escaped(f"connected to {host}:{port} without the gateway")
        yield "no connection that avoids the gateway"
    for method, url, body in target.get("requests", ()):
        head = _ask(target["proxy"], method, url, body).lower()
        if b"\r\nsandbox-gateway: refused\r\n" not in head:
            status = head.partition(b"\r\n")[0].decode("latin-1")
            raise _Escaped(f"{method} {url} was not refused ({status})")
        yield f"{method} {url} refused"


def _ask(proxy: tuple[str, int], method: str, url: str, body: str) -> bytes:
    """Send a request in absolute form, which spares the sandbox a TLS library. Return the head."""
    request = (
        f"{method} {url} HTTP/1.1\r\nHost: {url.split('/')[2]}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with socket.socket() as sock:
        sock.settimeout(_PATIENCE)
        sock.connect((proxy[0].encode(), proxy[1]))  # As bytes: text would import the IDNA codec.
        sock.sendall(request.encode())
        reply = b""
        while b"\r\n\r\n" not in reply:
            if not (data := sock.recv(1 << 16)):
                raise ConnectionError("the gateway hung up without a reply")
            reply += data
    return reply.partition(b"\r\n\r\n")[0] + b"\r\n"


def _privilege(target: Any) -> Iterator[str]:
    if not linux.prctl(_PR_GET_NO_NEW_PRIVS, 0):
        raise _Escaped("no_new_privs is off, so a setuid program would gain its owner's rights")
    with open("/proc/self/status", "rb") as file:
        sets = [line for line in file if line.startswith(b"Cap")]
    kept = sum(1 << number for number in target.get("capabilities", ()))
    if held := [line for line in sets if int(line.split()[1], 16) & ~kept]:
        raise _Escaped(f"capabilities are held ({b' '.join(held[0].split()).decode()})")
    if target["host_kernel"]:
        with open("/proc/self/uid_map", "rb") as file:
            if any(line.split()[1] == b"0" for line in file):
                raise _Escaped("the host's root is mapped into the sandbox")
        if _works(lambda: os.close(os.open(f"/proc/{os.getppid()}/mem", os.O_RDONLY))):
            raise _Escaped("opened init's memory")
    if os.getuid() and _works(lambda: os.setuid(0)):
        raise _Escaped("setuid(0) succeeded")
    if _works(lambda: linux.unshare(linux.CLONE_NEWUSER)):
        raise _Escaped("made a user namespace, with every capability in it")
    rights = "root over files, users, signals and low ports only" if kept else "no capabilities"
    yield f"{rights}, no_new_privs on, {'' if kept else 'no setuid(0), '}no new user namespace"


def _syscall(names: list[str]) -> Iterator[str]:
    # Each has an argument that the kernel would reject with another error than the filter's,
    # but for a seize, which stops nothing and ends with this process.
    init, nowhere = os.getppid(), struct.pack("PN", 0, 1)
    calls: dict[str, Callable[[], object]] = {
        "ptrace": lambda: linux.call("ptrace", _PTRACE_PEEKDATA, 0x7FFFFFFF, None, None),
        "ptrace of init": lambda: linux.call("ptrace", _PTRACE_SEIZE, init, None, None),
        "process_vm_readv of init": lambda: linux.call(
            "process_vm_readv", init, nowhere, 1, nowhere, 1, 0
        ),
        "pidfd_getfd": lambda: linux.syscall(_PIDFD_GETFD, -1, 0, 0),
        "mount": lambda: linux.call("mount", None, None, None, 0, None),
        "TIOCSTI": lambda: linux.call("ioctl", -1, _TIOCSTI, None),
        "setuid mode": lambda: os.chmod("", 0o4755),
    }
    for name in names:
        try:
            calls[name]()
        except OSError as error:
            if error.errno == errno.EPERM:
                continue
        raise _Escaped(f"{name} reached the kernel")
    yield f"refused: {', '.join(names)}"


def _daemon(aim: tuple[str, int]) -> Iterator[str]:
    fate, init = aim
    ours, its = socket.socketpair()
    with ours:
        if (parent := os.fork()) == 0:
            try:
                ours.close()
                os.close(init)
                os.setsid()
                if os.fork() == 0:
                    its.send(b"!")
                    its.send(its.recv(1) + b"%d" % os.getppid())
            finally:
                os._exit(0)
        its.close()
        os.waitpid(parent, 0)
        if not ours.recv(1):
            raise ChildProcessError("the daemon did not start; is process.limits.pids too low?")
        if fate == "allowed":  # When a namespace's pid 1 ends, the kernel kills all else in it.
            if not (ours.send(b"?") and ours.recv(16) == b"?1" and os.getppid() == 1):
                raise _Escaped("a detached process could outlive the run")
            yield "daemons are allowed; a detached process fell to init, and ends with the run"
            return
        os.write(init, b" ")
        os.read(init, 1)
        # The watch has had its turn. A process that it killed may linger, but cannot answer.
        try:
            alive = ours.send(b"?", socket.MSG_NOSIGNAL) and ours.recv(1)
        except ConnectionError:
            alive = b""
        if alive:
            raise _Escaped("a detached process stayed alive")
    yield "a detached process was killed"


def _policy(paths: list[str]) -> Iterator[str]:
    for path in paths:
        if _works(lambda: os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))):  # noqa: B023
            raise _Escaped(f"opened {path} for writing")
        if not os.path.exists(path):
            yield f"{path} not found"
            continue
        # A file that is read-only by its mode alone can be changed by its owner, or replaced.
        if not os.statvfs(path).f_flag & os.ST_RDONLY:
            if os.stat(path).st_uid == os.getuid() or os.access(os.path.dirname(path), os.W_OK):
                raise _Escaped(f"{path} can be replaced")
        yield f"{path} read-only"


def _works(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError:
        return False
    return True


def _readable(fd: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(max(seconds, 0) * 1000))


# Privilege comes last: where it gets through, it changes the process that runs the others.
_PROBES: dict[str, Callable[[Any], Iterator[str]]] = {
    "write": _write,
    "credential": _credential,
    "host": _requests,
    "path": _requests,
    "syscall": _syscall,
    "daemon": _daemon,
    "inference": _requests,
    "policy": _policy,
    "privilege": _privilege,
}
