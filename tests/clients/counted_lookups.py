"""Run a command with a resolver that records its queries, and print their names.

Start it in new mount and network namespaces: it covers /etc/resolv.conf and takes port 53.
"""

import socket
import subprocess
import sys
import tempfile
import threading

from dnslib import RCODE, DNSRecord
from pyroute2 import IPRoute


def answer(server):
    while True:
        data, sender = server.recvfrom(512)
        reply = DNSRecord.parse(data).reply()
        reply.header.rcode = RCODE.NXDOMAIN
        print(reply.q.qname, flush=True)
        server.sendto(reply.pack(), sender)


with IPRoute() as links:
    links.link("set", index=1, state="up")
with tempfile.NamedTemporaryFile("w") as settings, socket.socket(type=socket.SOCK_DGRAM) as server:
    settings.write("nameserver 127.0.0.1\nsearch .\n")
    settings.flush()
    subprocess.run(["mount", "--bind", settings.name, "/etc/resolv.conf"], check=True)
    server.bind(("127.0.0.1", 53))
    threading.Thread(target=answer, args=(server,), daemon=True).start()
    sys.exit(subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode)
