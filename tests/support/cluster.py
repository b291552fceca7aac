"""Gateways with a remote listener and one CA folder, and the sandboxes' relays to them."""

import contextlib
from datetime import timedelta

from sandbox_certs.authority import Authority
from sandbox_gateway.link.remote import RemoteLink
from sandbox_policy.load.loader import load_policy
from support.gateway import Gateway, request_through


def write_identity(signer, folder, name, **options):
    """The files of a sandbox's client certificate and key."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    for file, pem in zip(files, signer.issue([name], client=True, **options), strict=True):
        file.write_bytes(pem)
    return files


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, origin):
        super().__init__()
        self.folder, self.origin, self.clients = folder, origin, Authority.ephemeral()
        (folder / "clients.pem").write_bytes(self.clients.ca_pem)
        self.refusals = []

    def start(self, text, port=0, **more):
        env = self.origin.env | {"TEST_TOKEN": "the-real-secret"}
        flags = {"remote": f"127.0.0.1:{port}", "client_ca": "clients.pem", "listen": None}
        self.gateway = self.enter_context(Gateway(self.folder, text, env=env, **flags, **more))
        self.digest = load_policy(self.gateway.policy, workdir=str(self.folder)).digest

    def identity(self, name, signer=None, days=1):
        return write_identity(signer or self.clients, self.folder, name, life=timedelta(days))

    def attach(self, name, digest=None, **options):
        cert, key = self.identity(name, **options)
        address, ca = f"127.0.0.1:{self.gateway.remote_port}", self.gateway.ca_file
        relay = RemoteLink(address, ca=ca, cert=cert, key=key, on_refusal=self.refusals.append)
        self.callback(relay.close)
        relay.setup = relay.attach(digest or self.digest, ("127.0.0.1", 0), etc="/trust")
        return relay

    def send(self, relay, path, method="GET", **options):
        url = self.origin.url(path)
        return request_through(relay.port, self.gateway.ca_file, method, url, **options)
