"""`programs` brings single programs, and a program that was left outside is explained."""

import shutil

from support.files import SECRET, filesystem, lay, succeeded


def only(*programs):
    return filesystem(read=[], programs=["sh", "cat", *programs])


def test_only_the_named_programs_exist(user):
    allowed = [
        "python3 -c 'import ssl, sqlite3, ctypes, lzma, multiprocessing as m; m.Lock()'",
        "git init -q && git commit --allow-empty -m x && git gc",
    ]
    refused = ["ls", "/usr/bin/curl --version", "test -e /usr/bin/perl"]
    assert succeeded(user, *allowed, *refused, policy=only("python3", "git")) == allowed
    assert succeeded(user, *refused) == refused
    done = user.run("ls", policy=only())
    assert done.returncode == 127
    assert "add ls to filesystem.programs" in done.stderr


def test_a_compiler_brings_its_parts(user):
    lay(user.work, {"a.c": '#include <stdio.h>\nint main() { puts("built"); }', "Makefile": "a:"})
    done = user.sh("make -s CC=gcc a && ./a", policy=only("gcc", "make"))
    assert done.stdout == "built\n", done.stderr


def test_a_program_planted_on_the_path_brings_nothing(user):
    lay(user.home, {"private": f"#!/bin/sh\n{SECRET}"})
    lay(user.work, {"bin/ls": f"#!{user.home}/private\n"})
    (user.work / "bin/head").symlink_to(user.home / "private")
    env = {"PATH": f"{user.work}/bin:/usr/bin:/bin"}
    steps = ["/usr/bin/ls", f"cat {user.home}/private"]
    assert succeeded(user, *steps, policy=only("ls", "head"), env=env) == steps[:1]


def test_a_program_from_a_version_manager_names_its_grant(user):
    prefix = user.home / ".nvm/versions/node/v20"
    lay(prefix, {"bin/tool": "#!/bin/sh\necho ran"})
    env = {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
    done = user.run("tool", env=env)
    assert done.returncode == 127
    assert f"exists outside the sandbox: add {prefix} to filesystem.read" in done.stderr
    assert (
        user.run("tool", env=env, policy=filesystem(read=["/usr", str(prefix)])).stdout == "ran\n"
    )


def test_a_venv_that_links_into_the_home_names_its_grant(user):
    prefix = user.home / ".pyenv/versions/3"
    lay(prefix, {"bin/": ""})
    shutil.copy("/usr/bin/true", prefix / "bin/python")
    lay(user.work, {".venv/bin/pip": f"#!{user.work}/.venv/bin/python\n"})
    (user.work / ".venv/bin/python").symlink_to(prefix / "bin/python")
    for program in (".venv/bin/python", ".venv/bin/pip"):
        done = user.run(program)
        assert done.returncode == 127
        assert f"add {prefix} to filesystem.read" in done.stderr
    assert user.run(".venv/bin/pip", policy=filesystem(read=["/usr", str(prefix)])).returncode == 0


def test_a_program_of_a_node_package_brings_that_package_and_no_other(user):
    top = user.base / "lib/node_modules"
    tool = "#!/usr/bin/env node\nrequire('../main.js')"
    main = "console.log(require('fs').readdirSync(__dirname + '/..').join())"
    lay(top, {"@a/tool/bin/tool": tool, "@a/tool/main.js": main, "@a/other/main.js": ""})
    program = str(top / "@a/tool/bin/tool")
    done = user.run(program, policy=filesystem(read=[], programs=[program]))
    assert done.stdout == "tool\n", done.stderr
