"""The AppArmor profile that lets our keeper, and no other program, use user namespaces.

It attaches when that file is executed. `apparmor_restrict_unprivileged_unconfined` leaves that
alone, and stops only a change of profile on request, as by `aa-exec`.

`python -m sandbox_runner.run.diagnosis.apparmor` prints the commands that install both.
"""

import os
import re

from sandbox_runner.runtimes.namespaces import program


def profile_path() -> str:
    return f"/etc/apparmor.d/{os.path.basename(program.script_path())}"


def profile(path: str) -> str:
    # AppArmor attaches by the resolved path, and reads it as a pattern.
    literal = re.sub(r'[\\"*?\[\]{}^@\n]', lambda m: f"\\x{ord(m[0]):02x}", os.path.realpath(path))
    name = os.path.basename(path)
    return f'abi <abi/4.0>,\n\nprofile {name} "{literal}" flags=(unconfined) {{\n  userns,\n}}\n'


def install_commands() -> str:
    path = program.script_path()
    return (
        f"sudo install -D -m 755 /dev/stdin {path} <<'EOF'\n{program.script()}EOF\n"
        f"sudo install -m 644 /dev/stdin {profile_path()} <<'EOF'\n{profile(path)}EOF\n"
        f"sudo apparmor_parser -r {profile_path()}"
    )


if __name__ == "__main__":
    print(install_commands())
