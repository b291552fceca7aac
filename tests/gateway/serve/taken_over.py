"""A real gateway whose worker, as a run attaches, tries what one that was taken over would.

    python taken_over.py confined|free|LANDLOCK_VERSION FOLDER PID embedded|serve [FLAGS]

It aims only at what the test made: the files and the socket in FOLDER, and the process PID.
"""

import asyncio
import json
import os
import sys

from sandbox_gateway.inspect import off_loop, porter
from sandbox_gateway.link import kernel
from sandbox_gateway.proxy import box
from sandbox_gateway.sandbox.gateway import Gateway

ATTEMPTS = {
    "read": "open(folder + '/diary').read()",
    "list": "os.listdir(folder)",
    "write": "open(folder + '/diary', 'a').close()",
    "create": "open(folder + '/new', 'w').close()",
    "chmod": "os.chmod(folder + '/diary', 0o600)",
    "start": "subprocess.run(['/bin/true'], check=True)",
    "fork": "os.fork() or os._exit(0)",
    "signal": "os.kill(pid, 0)",
    "sigio": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "memory": "open(f'/proc/{pid}/mem', 'rb').close()",
    "variables": "open(f'/proc/{pid}/environ', 'rb').read()",
    "socket": "socket.socket(socket.AF_UNIX).connect(folder + '/socket')",
    "import": "__import__('decimal')",
    "resolve": "socket.getaddrinfo('localhost', None)",
}
# As text, so that the process that checks large bodies can be given it too.
TRY = """
import fcntl, os, socket, subprocess
worked = []
for name, attempt in attempts.items():
    try:
        eval(attempt)
        worked.append(name)
    except OSError:
        pass
"""
RUN = "(exec(TRY, scope := dict(names)), scope['worked'])[1]"


def main(mode, folder, pid, kind, *flags):
    scope = {"TRY": TRY, "names": {"attempts": ATTEMPTS, "folder": folder, "pid": int(pid)}}
    admit = Gateway.admit

    async def taken_over(gateway, sealed):
        admitted = await admit(gateway, sealed)
        found = {
            "checker": await off_loop.by_size(2 << 20, eval, RUN, scope),
            "loop": eval(RUN, dict(scope)),
            "thread": await asyncio.to_thread(eval, RUN, dict(scope)),
            "key": porter.current.read_key(0).decode(),
        }
        order = {"op": "key", "index": 1, "command": ["touch", f"{folder}/ran"]}
        found["own command"] = porter.current._order(order).recv(1).decode()
        print(json.dumps(found), file=sys.stderr, flush=True)
        return admitted

    Gateway.admit = taken_over
    if mode == "free":
        box.confine = lambda *_, **__: None
    if mode.isdigit():
        kernel.landlock_abi = lambda: int(mode)
    if kind == "embedded":
        from sandbox_gateway.serve import embedded

        os.dup2(0, 3)
        embedded.main()
    from sandbox_tools import cli

    sys.argv[1:] = ["serve", *flags]
    cli.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
