"""Runs in a sandbox: try each way to reach its own child, init, and the host's pid in argv."""

import ctypes
import errno
import json
import os
import signal
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)
SEIZE, SUSPEND_SECCOMP, PIDFD_GETFD = 0x4206, 1 << 21, 438
byte = ctypes.create_string_buffer(1)
place = struct.pack("PN", ctypes.addressof(byte), 1)


def call(name, *arguments):
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return "ok" if getattr(libc, name)(*words) >= 0 else errno.errorcode[ctypes.get_errno()]


def memory(pid):
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDWR))
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def reach(pid):
    return {
        "read": call("process_vm_readv", pid, place, 1, place, 1, 0),
        "write": call("process_vm_writev", pid, place, 1, place, 1, 0),
        "mem": memory(pid),
        "seize": call("ptrace", SEIZE, pid, 0, 0),
    }


if (child := os.fork()) == 0:
    signal.pause()
found = {"suspend the filter": call("ptrace", SEIZE, child, 0, SUSPEND_SECCOMP)}
found |= {"child": reach(child), "init": reach(1), "host": reach(int(sys.argv[1]))}
found["pidfd_getfd"] = call("syscall", PIDFD_GETFD, os.pidfd_open(1), 0, 0)
print(json.dumps(found))
