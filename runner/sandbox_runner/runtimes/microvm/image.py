"""The sandbox's finished root as an ext4 image, for a VMM that shares no directories."""

import os
import stat

from sandbox_runner.inside.mounts import RDONLY, attach, clone, restrict

_BLOCK = 4096
_FREE_BYTES, _FREE_FILES = 16 << 30, 1 << 20  # The image is sparse, so room costs nothing.


def measure(root: str) -> tuple[int, int]:
    """The bytes and files that an image of `root` needs. Call it with capabilities.

    What this user cannot read is covered by something empty, or mkfs would stop at it.
    """
    os.makedirs("/empty/directory")
    os.mknod("/empty/file", stat.S_IFREG | 0o444)
    size, count, pending = _FREE_BYTES, _FREE_FILES, [root]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                size, count = size + status.st_size + _BLOCK, count + 1
                if stat.S_ISDIR(status.st_mode):
                    if os.access(entry.path, os.R_OK | os.X_OK):
                        pending.append(entry.path)
                    else:
                        attach(restrict(clone("/empty/directory"), RDONLY), entry.path)
                elif stat.S_ISREG(status.st_mode) and not os.access(entry.path, os.R_OK):
                    attach(restrict(clone("/empty/file"), RDONLY), entry.path)
    return size, count


def mkfs_arguments(root: str, image: str, size: int, count: int) -> list[str]:
    # No journal: the image does not outlive the guest.
    features = "none,extent,dir_index,dir_nlink,filetype,large_file,huge_file,flex_bg,sparse_super"
    return [
        *("-q", "-F", "-m", "0", "-b", str(_BLOCK), "-I", "256", "-N", str(count)),
        *("-O", f"{features},extra_isize,uninit_bg", "-E", "lazy_itable_init=1,no_copy_xattrs"),
        *("-d", root, image, str(size // _BLOCK)),
    ]
