"""The confinement of each process that parses a sandbox's bytes. It cannot be undone."""

import contextlib
import ctypes
import errno
import os
import socket
import struct
import sys
import termios
from collections.abc import Iterable, Iterator

import sandbox_certs
import sandbox_gateway
import sandbox_policy
from sandbox_gateway.link import bpf, kernel
from sandbox_gateway.link.wire import LinkError

# Any other call fails with ENOSYS, on which the C library and libuv fall back.
_CALLS = """access brk clock_getres clock_gettime clock_nanosleep close dup dup2 dup3 epoll_create1
    epoll_ctl epoll_pwait epoll_wait eventfd2 exit exit_group faccessat faccessat2 fallocate flock
    fstat fstatfs ftruncate futex getcwd getdents64 getegid geteuid getgid getpid getrandom gettid
    gettimeofday getuid lseek lstat madvise memfd_create mmap mprotect mremap munmap newfstatat
    pipe2 poll ppoll pread64 pselect6 pwrite64 read readlink readlinkat readv restart_syscall rseq
    rt_sigaction rt_sigprocmask rt_sigreturn sched_getaffinity sched_yield select set_robust_list
    sigaltstack splice stat statx sysinfo uname wait4 write writev accept accept4 bind connect
    getpeername getsockname getsockopt recvfrom recvmsg sendmmsg sendmsg sendto setsockopt
    listen shutdown""".split()
_INT, _CLONE_THREAD, _NO_NEW_PRIVS, _READ_SEARCH = 0xFFFFFFFF, 0x10000, 38, 1 << 2
_WRITES = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_IOCTLS = termios.FIONREAD, termios.FIONBIO, termios.FIOCLEX, termios.TIOCOUTQ, termios.TCGETS

_LIBRARIES = "/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /nix/store /etc/ld.so.cache".split()


def confine(
    files: Iterable[str] = (), sockets: Iterable[str] = (), families: Iterable[int] = ()
) -> None:
    """Call it before any thread or event loop exists: a thread or a ring would stay outside.

    It may read `files`, make sockets of `families`, and connect to those in the folders `sockets`.
    """
    rights = dict.fromkeys([*_code(), os.devnull, *files], kernel.READ_FILE | kernel.READ_DIR)
    if (version := kernel.landlock_abi()) >= kernel.GUARDS_SOCKETS:
        rights |= {path: rights.get(path, 0) | kernel.RESOLVE_UNIX for path in sockets}
    try:
        if len(os.listdir("/proc/self/task")) > 1:
            raise OSError(0, "something in this Python has started a thread")
        program = bpf.assemble(bpf.libseccomp().ERRNO(errno.ENOSYS), _calls(families))
        _drop_capabilities()
        kernel.call("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0)
        if version:  # Otherwise the run and `serve` say so.
            kernel.landlock(version, _opened(rights))
        kernel.install_filter(program, notify=False)
    except OSError as error:
        cause = f"the gateway cannot confine itself ({error.strerror})"
        raise LinkError(cause, "run `sandbox-run --doctor`") from None


def _calls(families: Iterable[int]) -> Iterator[bpf.Rule]:
    checked = [
        ("open", (1, _WRITES, 0)),
        ("openat", (2, _WRITES, 0)),
        ("clone", (0, _CLONE_THREAD, _CLONE_THREAD)),
        ("tgkill", (0, _INT, os.getpid())),
        ("prlimit64", (0, _INT, 0)),
        ("socketpair", (1, 0xF, socket.SOCK_STREAM)),  # A datagram pair can send to any path.
        ("fcntl", (1, _INT - 7, 0)),  # Flags and locks, but not F_SETOWN, which signals.
        ("fcntl", (1, _INT - 15, 1024)),  # Duplicates, pipe sizes and seals.
        *(("ioctl", (1, _INT, request)) for request in _IOCTLS),
        *(("socket", (0, _INT, family)) for family in families),
    ]
    yield from (("allow", name, ()) for name in _CALLS)
    yield from (("allow", name, [match]) for name, match in checked)


def _code() -> list[str]:
    """Not all of `sys.path`, which may hold the working directory or a project of the user's."""
    packages = [path for path in sys.path if path.endswith(("/site-packages", "/dist-packages"))]
    modules = os, sandbox_certs, sandbox_gateway, sandbox_policy
    folders = [os.path.dirname(module.__file__ or "") for module in modules]
    beside = os.path.dirname(folders[2])  # After `pip install --target`, the libraries are here.
    packages += [beside] if os.path.isdir(f"{beside}/uvloop") else []
    return [*_LIBRARIES, f"{sys.base_exec_prefix}/{sys.platlibdir}", *packages, *folders]


def _opened(rights: dict[str, int]) -> Iterator[tuple[int, int]]:
    for path, allowed in rights.items():
        with contextlib.suppress(OSError):  # Each host has only some of them.
            yield os.open(path, os.O_PATH), allowed


def _drop_capabilities() -> None:
    """Root keeps one, with which it reads an installation that belongs to a user."""
    header, held = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    kernel.call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & _READ_SEARCH
    kernel.call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
