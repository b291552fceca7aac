"""forger.py ADDRESS JOB: a member's own client, which sends whatever sealed policy JOB has.

It makes JOB's requests, and prints their replies, all that its standing holds, or the refusal.
"""

import contextlib
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from sandbox_gateway.link.client import LinkError
from sandbox_gateway.link.shared import connect
from support.gateway import request_through

job, found = json.loads(sys.argv[2]), {"replies": []}
try:
    link = connect(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", 0))
    message = {"sandbox": job["id"], "policy": job["sealed"], "listeners": ["proxy"]}
    link._attach({**message, "audit": False, "sought": job.get("sought", {})}, [listener.fileno()])
    setup = link.attached()
    link.hand_over()
except LinkError as error:
    print(json.dumps({"refused": error.cause}))
    sys.exit()
standing = link._kept[1][-2]
with tempfile.NamedTemporaryFile() as ca:
    Path(ca.name).write_bytes(setup.files[setup.env["SSL_CERT_FILE"]])
    for request in job["requests"]:
        os.pwrite(standing, bytes(16), 0)  # Nothing spent.
        reply = request_through(listener.getsockname()[1], ca.name, *request)
        found["replies"].append([reply.status, reply.body.decode()])
found["standing"] = os.pread(standing, 1 << 20, 0).decode("latin-1")
with contextlib.suppress(PermissionError):
    os.ftruncate(standing, 0)
    found["shrunk"] = True
link.detach()
print(json.dumps(found))
