"""The AppArmor profile that lets our launcher, and no other program, use user namespaces.

`python -m sandbox_runner.run.diagnosis.apparmor [LAUNCHER]` prints it.
"""

import os
import re
import sys
import sysconfig

PROFILE_PATH = "/etc/apparmor.d/sandbox-run"


def launcher() -> str:
    if os.path.basename(sys.argv[0]) == "sandbox-run":
        return sys.argv[0]
    return os.path.join(sysconfig.get_path("scripts"), "sandbox-run")


def profile(path: str) -> str:
    # AppArmor attaches by the resolved path, and reads it as a pattern.
    literal = re.sub(r'[\\"*?\[\]{}^@\n]', lambda m: f"\\x{ord(m[0]):02x}", os.path.realpath(path))
    return (
        f'abi <abi/4.0>,\n\nprofile sandbox-run "{literal}" flags=(unconfined) {{\n  userns,\n}}\n'
    )


def install_commands() -> str:
    return (
        f"sudo tee {PROFILE_PATH} <<'EOF'\n{profile(launcher())}EOF\n"
        f"sudo apparmor_parser -r {PROFILE_PATH}"
    )


if __name__ == "__main__":
    print(profile(sys.argv[1] if len(sys.argv) > 1 else launcher()), end="")
