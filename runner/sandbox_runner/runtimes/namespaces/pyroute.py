"""Every use of pyroute2 that its public interface does not cover.

`IPRoute` opens its own socket, and ours come from other namespaces. So we encode its message
classes and send them ourselves.
"""

import importlib.util
import os
import socket
import sys
from typing import Any

_REQUEST_AND_ACK = 1 | 4


def skip_package_init() -> None:
    """Call this only in a process that is ours alone: `from pyroute2 import ...` then fails.

    Its `__init__` imports the whole library, which takes four times as long as what we use.
    """
    if "pyroute2" not in sys.modules and (spec := importlib.util.find_spec("pyroute2")):
        sys.modules["pyroute2"] = importlib.util.module_from_spec(spec)


def nested(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"attrs": [list(pair) for pair in attributes.items()]}


def build(kind: Any, attributes: dict[str, Any], **fields: int) -> Any:
    message = kind()
    message.update({**fields, **nested(attributes)})
    return message


def request(netlink: socket.socket, kind: int, flags: int, message: Any) -> None:
    message["header"].update(type=kind, flags=_REQUEST_AND_ACK | flags)
    message.encode()
    netlink.send(message.data)
    # The acknowledgement is a 16-byte header, then a negated errno.
    if code := -int.from_bytes(netlink.recv(4096)[16:20], sys.byteorder, signed=True):
        raise OSError(code, os.strerror(code))
