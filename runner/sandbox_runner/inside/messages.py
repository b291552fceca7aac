"""The fields of what init is asked, less `op`. A default run does not import this.

Init's answers stay untyped: from a guest they are hostile, so their reader checks each field.
"""

from typing import Any, Literal, TypedDict


class Checklist(TypedDict):
    id: int
    targets: dict[str, Any]


class Spawn(TypedDict, total=False):
    id: int
    stdio: list[str]  # "fd" for the next descriptor, "null" or "pty".
    cwd: str
    user: str  # A name or a uid, under `process.user: root`.
    argv: list[str]
    env: dict[str, str]
    terminal: dict[str, Any]
    apart: bool  # Its terminal is not init's, but that of a session which it leads.
    job: Literal["read", "write", "pack", "unpack"]  # On `path`, in place of `argv`.
    path: str


class Signal(TypedDict):
    id: int
    signal: int
    whom: Literal["process", "group", "tree"]


class Resize(TypedDict, total=False):
    id: int  # Of a command that is apart. Without one, init's own terminal.
    size: str


class Dial(TypedDict):
    id: int
    port: int
