"""Copy the image's files into the empty volumes that will hide them."""

import os
import subprocess

from sandbox_runner.errors import SandboxError


def main(*pairs: str) -> int:
    for pair in pairs:
        source, _, volume = pair.rpartition(":")
        if not os.path.lexists(source):
            continue
        # The entries one by one: the volume's own directory is not ours to re-time.
        entries = [os.path.join(source, name) for name in os.listdir(source)]
        copy = ["cp", "-RP", "--preserve=mode,timestamps,links", "-t", volume, "--", *entries]
        if entries and subprocess.run(copy).returncode:
            raise SandboxError(
                f"cannot copy {source} out of the image", f"let uid {os.getuid()} read all of it"
            )
    return 0
