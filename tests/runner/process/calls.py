"""Make each call that the filter treats specially, and print its errno by name.

Every call that would do something has arguments that the kernel rejects, so this is harmless on a
host, where it shows that the kernel itself answers differently.
"""

import ctypes
import errno
import json
import mmap
import os
import socket
import sys

libc = ctypes.CDLL(None, use_errno=True)
NUMBERS = json.loads(sys.argv[1])
NOBODY, HIGH = 0x7FFFFFFF, 1 << 32


def raw(name, *arguments):
    padded = (NUMBERS.get(name, name), *arguments, 0, 0, 0, 0, 0, 0)[:7]
    result = libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in padded))
    return errno.errorcode[ctypes.get_errno()] if result == -1 else "ok"


def i386_getpid():
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=7)
    page.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20; int 0x80; ret
    result = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
    return "ok" if result > 0 else errno.errorcode[-result]


results = {
    "ptrace": raw("ptrace", 2, NOBODY),
    "process_vm_readv": raw("process_vm_readv", NOBODY, 0, 0, 0, 0, 99),
    "mount": raw("mount"),
    "open_tree": raw("open_tree", -1, 0, -1),
    "setns": raw("setns", -1),
    "unshare": raw("unshare", 0x10000000 | 1),
    "clone": raw("clone", 0x10000000 | 0x200),
    "keyctl": raw("keyctl", 9999),
    "add_key": raw("add_key"),
    "TIOCSTI": raw("ioctl", -1, 0x5412),
    "TIOCSTI, upper half set": raw("ioctl", -1, HIGH | 0x5412),
    "TIOCLINUX": raw("ioctl", -1, 0x541C),
    "chmod setuid": raw("fchmodat", -1, b"", 0o4755),
    "fchmod set-id": raw("fchmod", -1, 0o6755),
    "create setuid": raw("openat", -1, b"", os.O_CREAT, 0o4755),
    "tmpfile setuid": raw("openat", -1, b"", os.O_TMPFILE | os.O_RDWR, 0o4755),
    "mknod setuid": raw("mknodat", -1, b"", 0o104755),
    "own listener": raw("seccomp", 1, 8),
    "vsock": raw("socket", 40, 15),
    "vsock, upper half set": raw("socket", HIGH | 40, 15),
    "packet": raw("socket", 17, 15),
    "raw IP": raw("socket", 2, 3, 9999),
    "netfilter": raw("socket", 16, 15, 12),
    "bpf": raw("bpf", 9999),
    "init_module": raw("init_module"),
    "clone3": raw("clone3"),
    "openat2": raw("openat2"),
    "io_uring_setup": raw("io_uring_setup"),
    "from the future": raw(1000),
    "TIOCGWINSZ": raw("ioctl", -1, 0x5413),
    "chmod": raw("fchmod", -1, 0o1755),
    "open, mode unused": raw("openat", -1, b"", os.O_RDONLY, 0o4755),
    "tcp": raw("socket", 2, 1 | socket.SOCK_CLOEXEC, 6),
    "udp": raw("socket", 2, 2 | socket.SOCK_NONBLOCK),
    "unix": raw("socket", 1, 5),
    "route netlink": raw("socket", 16, 3),
}
if "i386" in sys.argv:
    results |= {"i386": i386_getpid(), "x32": raw(0x40000000 | 39)}
print(json.dumps(results))
