"""A run's link, with loopback sockets where a run would have those of its own namespaces."""

import contextlib
import os
import socket

from dnslib import DNSRecord

from sandbox_gateway.link import client as link
from sandbox_gateway.link.audit.writer import open_log
from sandbox_gateway.link.client import LinkError, Listener
from sandbox_gateway.link.shared import connect
from sandbox_policy.load.loader import parse_policy
from support.gateway import PATIENCE, request_through


class Run(contextlib.AbstractContextManager):
    def __init__(self, folder, text, address=None, log=None, extra=0):
        self.link = connect(address) if address else link.start_embedded()
        self.log = log or folder / f"{os.urandom(4).hex()}.jsonl"
        dns = socket.socket(type=socket.SOCK_DGRAM)
        dns.bind(("127.0.0.1", 0))
        sockets = {Listener("dns", "edge", 53): dns}
        for number in range(1 + extra):
            last = sockets[Listener("proxy", "edge", number)] = socket.create_server(
                ("127.0.0.1", 0)
            )
        self.port, self.dns = last.getsockname()[1], dns.getsockname()
        fd = open_log(self.log)
        try:
            self.link.attach("box", parse_policy(text), sockets, fd)
            self.setup = self.link.attached()
        except LinkError:
            self.link.close()
            raise
        finally:
            os.close(fd)
            for sock in sockets.values():
                sock.close()
        self.ca_file = folder / f"{self.port}.pem"
        self.ca_file.write_bytes(self.setup.files[self.setup.env["SSL_CERT_FILE"]])

    def request(self, method, url, **options):
        return request_through(self.port, self.ca_file, method, url, **options)

    def ask(self, *packets):
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.settimeout(PATIENCE)
            for packet in packets:
                sock.sendto(packet, self.dns)
            return DNSRecord.parse(sock.recv(512))

    def look_up(self, name, kind="A"):
        return self.ask(DNSRecord.question(name, kind).pack())

    def refusals(self):
        self.link.flush()
        return self.link.refusals()

    def __exit__(self, *_):
        self.link.close()
