"""The files that a guest's boot module needs: this interpreter, and the modules that it imports.

A guest is given these and not our installation, so it sees no host path that the policy omits.
They are found by importing the boot module in a fresh interpreter and asking what that has loaded.
"""

import ctypes
import importlib
import importlib.machinery
import importlib.util
import marshal
import os
import sys
from typing import Any

INTERPRETER = "/boot/python"
_MODULES = "/boot/modules"


class _LinkMap(ctypes.Structure):
    """The public head of the dynamic loader's `struct link_map`."""

    _fields_ = [
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    ]


def main(boot: str) -> None:
    """Write to stdout, marshalled, the contents of each file by its path in the guest."""
    importlib.import_module(boot)
    files = {
        INTERPRETER: _read("/proc/self/exe"),
        # Beside the interpreter, this file replaces its whole search for modules.
        f"{INTERPRETER}._pth": f"{_MODULES}\n".encode(),
        "/init": f"#!{INTERPRETER} -Xutf8\nfrom {boot} import main\nmain()\n".encode(),
    }
    extensions = set()
    for name, module in list(sys.modules.items()):
        spec: Any = getattr(module, "__spec__", None)
        if not spec or not spec.has_location or spec.name != name:
            continue
        path = f"{_MODULES}/{name.replace('.', '/')}"
        if isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
            extensions.add(spec.origin)
            files[f"{path}.so"] = _read(spec.origin)
        else:  # Compiled here, where it is fast, and stored without its source.
            path += "/__init__" if spec.submodule_search_locations else ""
            header = importlib.util.MAGIC_NUMBER + bytes(12)
            files[f"{path}.pyc"] = header + marshal.dumps(spec.loader.get_code(name))
    for library in set(_libraries()) - extensions:
        name = os.path.basename(library)
        # The loader is found by the path in the interpreter's header, and it searches /lib.
        files[library if name.startswith("ld-") else f"/lib/{name}"] = _read(library)
    with open(1, "wb") as output:
        marshal.dump(files, output)


def _libraries() -> list[str]:
    found, address = [], ctypes.CDLL(None)._handle
    while address:
        entry = _LinkMap.from_address(address)
        if entry.name and entry.name.startswith(b"/"):
            found.append(os.fsdecode(entry.name))
        address = entry.next
    return found


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
