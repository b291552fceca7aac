"""`spawn_in_session` for a Python whose `os.posix_spawn` has no `setsid`."""

import ctypes
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_OPAQUE = 64  # Words: room for any of the C library's structures below.


def through_libc(
    path: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    actions: Sequence[tuple[Any, ...]],
    defaults: Collection[int],
) -> int:
    libc = ctypes.CDLL(None)

    def call(name: str, *arguments: object) -> None:
        if code := getattr(libc, f"posix_spawn{name}")(*arguments):
            raise OSError(code, os.strerror(code), path)

    def strings(texts: Sequence[str]) -> object:
        if any("\0" in text for text in texts):
            raise ValueError("embedded null byte")
        return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))

    files, attributes, signals = ((ctypes.c_long * _OPAQUE)() for _ in range(3))
    words, variables = strings(argv), strings([f"{name}={value}" for name, value in env.items()])
    call("attr_init", attributes)
    call("attr_setflags", attributes, _SETSIGDEF | _SETSIGMASK | _SETSID)
    call("attr_setsigmask", attributes, signals)
    for number in defaults:
        libc.sigaddset(signals, number)
    call("attr_setsigdefault", attributes, signals)
    call("_file_actions_init", files)
    try:
        for kind, *rest in actions:
            name = {os.POSIX_SPAWN_DUP2: "dup2", os.POSIX_SPAWN_OPEN: "open"}[kind]
            arguments = [os.fsencode(each) if isinstance(each, str) else each for each in rest]
            call(f"_file_actions_add{name}", files, *arguments)
        pid = ctypes.c_int()
        call("", ctypes.byref(pid), os.fsencode(path), files, attributes, words, variables)
    finally:
        call("_file_actions_destroy", files)
    return pid.value
