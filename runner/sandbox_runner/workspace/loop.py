"""A filesystem of a fixed size, on a file with no name. Only the host's root can make one.

It is mounted nowhere on the host, and all of it goes with its last descriptor, also after a kill.
"""

import errno
import fcntl
import os
import struct
import tempfile

from sandbox_runner import linux
from sandbox_runner.host import tools
from sandbox_runner.inside import mounts

_GET_FREE, _CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR, _DIRECT_IO = 4, 16  # Or each page would be cached twice.
_CONFIG = struct.Struct("II52xI240x")  # struct loop_config: its file, block size and flags.
_BLOCK = 4096
_TRIES = 100


def filesystem(size: int, directory: str, owner: tuple[int, int]) -> int:
    """A detached mount of an empty ext4, whose sparse file is in `directory`."""
    with tempfile.TemporaryFile(dir=directory) as file:
        file.truncate(size // _BLOCK * _BLOCK)
        argv = ["mkfs.ext4", "-q", "-F", "-b", str(_BLOCK), "-m", "0", "-i", "8192", "-I", "256"]
        # It does not outlive the run, so it needs no journal and no spare superblocks.
        argv += ["-O", "^has_journal,^resize_inode,sparse_super2"]
        argv += ["-E", "num_backup_sb=0,root_owner={}:{}".format(*owner)]
        fd = file.fileno()
        tools.run([*argv, f"/proc/self/fd/{fd}"], "format the disk", fds=[fd])
        path, device = _attach(fd)
    with linux.closing(device):
        return mounts.create("ext4", mounts.NOSUID | mounts.NODEV, source=path, barrier="0")


def _attach(fd: int) -> tuple[str, int]:
    with linux.closing(os.open("/dev/loop-control", os.O_RDWR)) as control:
        for _ in range(_TRIES):
            path = f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}"
            device = os.open(path, os.O_RDWR)
            try:
                fcntl.ioctl(device, _CONFIGURE, _CONFIG.pack(fd, _BLOCK, _AUTOCLEAR | _DIRECT_IO))
                return path, device
            except OSError as error:
                os.close(device)
                if error.errno != errno.EBUSY:  # Another run was quicker.
                    raise
    raise OSError(errno.EBUSY, "no loop device is free")
