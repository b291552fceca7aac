"""`filesystem.programs`: single programs and what they load, in place of all of /usr."""

import glob
import os
import re

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, tools
from sandbox_runner.host.grants import Grants

# What a program opens or runs that no header names. A pattern starts at the program's prefix;
# a word with no slash is another program.
_COMPANIONS = {
    r"python(3\.\d+)": r"lib/python\1 lib64/python\1 lib/python3 local/lib/python\1 "
    "share/python-wheels",
    r"git": "lib/git-core libexec/git-core share/git-core sh",
    r"node(js)?": "share/nodejs",
    r"perl[\d.]*": "lib/*/perl lib/*/perl-base lib/*/perl5 lib64/perl5 share/perl share/perl5",
    r"(.*-)?(gcc|g\+\+)(-\d+)?": "lib/gcc libexec/gcc include/ as ld lib/*-linux-gnu/*crt*.o "
    "lib/*-linux-gnu/lib[cm].so lib/*-linux-gnu/libmvec.so* lib/*-linux-gnu/libc_nonshared.a "
    "lib/*-linux-gnu/libpthread.a lib/*-linux-gnu/libstdc++.so*",
    r"g?make": "sh",
}
# Data, and what the C library loads by itself.
_ALWAYS = (
    "/usr/lib/locale /usr/share/zoneinfo /usr/share/terminfo /lib/terminfo /usr/lib/ssl/* "
    "/usr/lib/*/gconv /lib/*/libgcc_s.so.1 /lib64/libgcc_s.so.1 /usr/lib/*/ossl-modules"
)
# Code among the companions, whose libraries are needed too.
_LOADED = ("lib-dynload/*.so", "git-remote-http", "*/*/cc1", "*/*/cc1plus", "*/*/lto1")


def grant_programs(names: tuple[str, ...], grants: Grants) -> None:
    todo, seen, code = list(names), set(), []
    while todo:
        name = todo.pop()
        if name in seen:
            continue
        seen.add(name)
        program = grants.offer(_locate(name, grants))
        if package := re.match(r".*/node_modules/(@[^/]+/)?[^/]+(?=/)", program):
            grants.offer(package[0])
        start = paths.read(program, 256)
        if start.startswith(b"#!"):
            words = os.fsdecode(start[2:].partition(b"\n")[0]).split()
            todo += words[:1]
            if words and os.path.basename(words[0]) == "env":
                todo += [word for word in words[1:] if word[0] != "-" and "=" not in word][:1]
            continue
        code.append(program)
        prefix = glob.escape(os.path.dirname(os.path.dirname(program)))
        for pattern, companions in _COMPANIONS.items():
            match = re.fullmatch(pattern, os.path.basename(program))
            for word in match.expand(companions).split() if match else ():
                if "/" not in word:
                    todo.append(f"/bin/{word}")
                    continue
                for path in glob.glob(f"{prefix}/{word}"):
                    place = glob.escape(grants.offer(path))
                    code += [file for inner in _LOADED for file in glob.glob(f"{place}/{inner}")]
    for pattern in _ALWAYS.split():
        for path in glob.glob(pattern):
            if not os.path.realpath(path).startswith("/etc/"):
                grants.offer(path)
    for library in _libraries([path for path in code if not grants.hostile(path)]):
        grants.offer(library)


def _libraries(code: list[str]) -> set[str]:
    """The host's loader maps each file, and runs none of it."""
    purpose = "list a program's libraries"
    modules = [path for path in code if path.endswith(".so")]
    programs = [path for path in code if path not in modules]
    listing = os.fsdecode(tools.run(["ldd", *programs], purpose, fine=(0, 1))) if programs else ""
    if modules:
        # ldd takes several processes for each file, and Python has dozens of modules.
        loader = tools.find("ld.so")
        argv = ["ldd", *modules]
        if loader and not re.search("[ :]", "".join(modules)):
            argv = [loader, "--preload", ":".join(modules), modules[0]]
        env = {"LD_TRACE_LOADED_OBJECTS": "1"} if argv[0] != "ldd" else {}
        listing += os.fsdecode(tools.run(argv, purpose, fine=(0, 1), env=env))
    return set(re.findall(r"^\t(?:\S+ => )?(/.*) \(0x", listing, re.MULTILINE))


def _locate(name: str, grants: Grants) -> str:
    """A sandbox must not choose the program: its headers say which host files come with it."""
    for directory in [*os.get_exec_path(), *tools.SYSTEM_PATH]:
        path = tools.find(name, [directory])
        # A version manager's shim is a script that needs the whole manager.
        if path and ("/" in name or os.path.basename(directory) != "shims"):
            found = paths.resolve(path)
            if not grants.planted(found) and not grants.hostile(found.path):
                return path
    raise SandboxError(
        f"filesystem.programs names {name}, which is not on PATH outside the workspace",
        "install it, or give its absolute path",
    )
