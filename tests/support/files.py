"""Lay out files for a test, and try things on them from inside a sandbox."""

import os
import subprocess
import sys

SECRET = "made-up-secret-4711"
_FORCED = """
import sys
from sandbox_runner import cli
from sandbox_runner.inside import landlock
version = int(sys.argv.pop(1))
landlock.abi = lambda: version
sys.exit(cli.main())
"""


def with_landlock(version):
    """In place of `sandbox-run`: one that takes the kernel's Landlock to be of this version."""
    return [sys.executable, "-I", "-c", _FORCED, str(version)]


def lay(top, files):
    """Write `files`, by relative path. A path that ends in a slash is a directory."""
    for name, text in files.items():
        path = top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        else:
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)


def listing(top):
    """Every path under `top`, with its content or its link's target."""
    found = {}
    for directory, folders, files in os.walk(top):
        for name in folders + files:
            path = top / directory / name
            content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
            found[str(path.relative_to(top))] = os.readlink(path) if path.is_symlink() else content
    return found


def filesystem(**keys):
    return {"filesystem": keys}


def attempts(*commands):
    """A script that prints each of `commands` that succeeds."""
    return "\n".join(
        f"if ( {command} ) >/dev/null 2>&1; then cat <<'END'\n{command}\nEND\nfi"
        for command in commands
    )


def succeeded(user, *commands, **options):
    done = user.sh(attempts(*commands) + "\necho end", **options)
    assert done.stdout.endswith("end\n"), done.stderr
    return done.stdout.splitlines()[:-1]


def git(user, *arguments, cwd=None):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    done = user.host("git", *identity, *arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def repository(user, files):
    lay(user.work, files)
    script = "git init -qb main && git add -A && git -c user.name=T -c user.email=t@example.com "
    assert user.host("sh", "-c", script + "commit -qm first").returncode == 0


def paused(user, before, after, landlock=None, **options):
    """Start a sandbox that runs `before`, then waits for a line on stdin to run `after`."""
    script = f"{before}\necho ready\nread line\n{after}"
    wanted = {key: options.pop(key) for key in ("policy", "flags", "log") if key in options}
    argv = user.command("sh", "-c", script, **wanted)
    if landlock is not None:
        argv[:1] = with_landlock(landlock)
    child = user.popen(argv, stdin=subprocess.PIPE, **options)
    assert child.stdout.readline() == "ready\n", child.communicate()
    return child
