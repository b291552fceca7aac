"""The steps from which a sandbox's root is made."""

from typing import Literal, NamedTuple

Kind = Literal[
    "bind",  # The host's `source`.
    "device",  # The same, for a device node.
    "overlay",  # `source`, then `above`, under the writable `layer` (in scratch space if empty).
    "scratch",  # A private directory: a copy of `source`, or a layer over `above`, or empty.
    "disk",  # `source` is to have the layers of the steps that are `on_disk`.
    "proc",
    "dev",
    "cgroup",  # Read-only: the v1 hierarchy of the controllers in `text`, or else v2.
    "blank",  # An empty directory, over whatever is there.
    "directory",
    "link",  # To `text`.
    "shortcut",  # A link in the home, to `text`, unless something is already there.
    "file",  # Holds `text`.
    "program",  # The same, and can be run.
    "append",  # Holds what it held, then `text`.
    "rebind",  # What is already at `path`, now read-only or writable.
    "pin",  # Cannot be renamed or removed.
    "mask",  # "Not found", or an empty directory.
    "seal",  # A file that cannot be opened.
    "detour",  # A link to `text`, over the file that is there.
    "show",  # What is mounted at `source`, once more.
    "cover",  # A read-only copy of a directory, in which the file `source` holds `text`.
]

# These can be played again during a run.
RESTORABLE = ("rebind", "pin", "mask", "seal", "detour", "show")


class Mount(NamedTuple):
    kind: Kind
    path: str
    source: str = ""
    writable: bool = False
    text: str = ""
    layer: str = ""
    above: tuple[str, ...] = ()
    on_disk: bool = False
