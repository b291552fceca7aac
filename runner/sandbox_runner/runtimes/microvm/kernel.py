"""The guest's kernel: a distribution's stock one, unpacked, and the modules that it must load."""

import glob
import hashlib
import lzma
import os
import re
import subprocess
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store

VARIABLE = "SANDBOX_MICROVM_KERNEL"
_FIX = (
    "install your distribution's kernel package, or unpack one anywhere (`dpkg-deb -x`) and set "
    f"{VARIABLE} to its boot/vmlinuz-VERSION"
)
_OPTIONAL = ("crc32c_generic",)  # From Linux 6.14 on, ext4 does without it, and it may be gone.
_ELF = b"\x7fELF"


class Kernel(NamedTuple):
    image: str  # ROOT/boot/vmlinuz-VERSION, or vmlinux-VERSION if it is already unpacked.
    modules: str  # ROOT/lib/modules/VERSION


def find_kernel() -> Kernel:
    chosen = os.environ.get(VARIABLE)
    newest_first = sorted(glob.glob("/boot/vmlinu[xz]-*"), key=_version, reverse=True)
    for image in map(os.path.realpath, [chosen] if chosen else newest_first):
        root, version = os.path.dirname(os.path.dirname(image)), image.rpartition("vmlinu")[2][2:]
        for library in ("lib", "usr/lib"):
            modules = os.path.join(root, library, "modules", version)
            files = (image, f"{modules}/modules.builtin", f"{modules}/modules.order")
            if all(os.path.isfile(path) and os.access(path, os.R_OK) for path in files):
                return Kernel(image, modules)
    where = f"at {chosen}" if chosen else "in /boot"
    raise SandboxError(f"runtime: microvm found no readable kernel with its modules {where}", _FIX)


def unpacked(kernel: Kernel) -> str:
    """The kernel as an ELF file, which both VMMs boot directly. It is kept for later runs."""
    with open(kernel.image, "rb") as file:
        if file.read(4) == _ELF:
            return kernel.image
        file.seek(0)
        image = file.read()
    directory = store.directory("kernels-v1")
    path = os.path.join(directory, hashlib.sha256(image).hexdigest())
    if not os.path.exists(path):
        # The x86 boot protocol: the payload's place is counted from the end of the set-up code.
        offset, length = (int.from_bytes(image[at : at + 4], "little") for at in (0x248, 0x24C))
        start = offset + (sum(image[0x1F1:0x1F2]) + 1) * 512
        elf = _decompress(image[start : start + length], kernel.image)
        if image[0x202:0x206] != b"HdrS" or not elf.startswith(_ELF):
            raise SandboxError(f"{kernel.image} is not an x86 kernel that we can unpack", _FIX)
        with tempfile.NamedTemporaryFile(dir=directory) as new:
            new.write(elf)
            new.flush()
            os.fchmod(new.fileno(), 0o644)  # The VMM opens it again, perhaps as another user.
            with suppress(FileExistsError):  # Another run has unpacked the same kernel meanwhile.
                os.link(new.name, path)
    return path


def modules(kernel: Kernel, names: Iterable[str]) -> dict[str, bytes]:
    """The modules that are not built in, and all that they need, in the order to load them."""
    with open(f"{kernel.modules}/modules.builtin") as file:
        built_in = set(map(_name, file))
    with open(f"{kernel.modules}/modules.order") as file:
        paths = {_name(line): f"{kernel.modules}/{line.strip()}" for line in file}
    found: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in built_in or name in found or (name in _OPTIONAL and name not in paths):
            return
        files = glob.glob(glob.escape(paths[name]) + "*") if name in paths else []
        if not files:
            raise SandboxError(f"the kernel {kernel.image} has no module {name}", _FIX)
        with open(files[0], "rb") as file:
            code = _decompress(file.read(), files[0])
        for listed in re.findall(rb"\0depends=([\w,-]+)\0", code):
            for other in listed.decode().split(","):
                add(_name(other))
        found[name] = code

    for name in names:
        add(name)
    return found


def _decompress(data: bytes, source: str) -> bytes:
    """Each format's reader stops at the end of its stream: a kernel has its size after that."""
    try:
        if data.startswith(b"\xfd7zXZ"):
            return lzma.LZMADecompressor().decompress(data)
        if data.startswith(b"\x1f\x8b"):
            return zlib.decompressobj(31).decompress(data)
        if data.startswith(b"\x28\xb5\x2f\xfd"):
            return subprocess.run(["/usr/bin/zstd", "-dc"], input=data, capture_output=True).stdout
    except (OSError, lzma.LZMAError, zlib.error) as error:
        raise SandboxError(f"cannot unpack {source}: {error}", _FIX) from None
    return data


def _name(path: str) -> str:
    return os.path.basename(path.strip()).partition(".")[0].replace("-", "_")


def _version(path: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path)]
