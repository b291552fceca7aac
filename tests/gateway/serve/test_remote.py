import contextlib
import socket
import ssl

import pytest

from sandbox_certs.authority import Authority
from sandbox_gateway.link.audit.verify import verify
from sandbox_gateway.link.client import PROXY_PROTOCOL, REMOTE_NAME, SERVED, LinkError
from support.cluster import Cluster
from support.gateway import PATIENCE, policy


@pytest.fixture
def cluster(tmp_path, origin):
    with Cluster(tmp_path, origin) as cluster:
        yield cluster


def rules(origin, **more):
    return policy([f"GET,PUT {origin.url('/ok')} -> allow"], **more)


def test_each_certificate_has_its_own_probe_phase_keys_and_events(cluster, origin):
    credentials = [{"env": "TEST_TOKEN", "for": origin.url("/ok")}]
    cluster.start(rules(origin, network={"credentials": credentials}))
    one, two = cluster.attach("one"), cluster.attach("two")
    one.hand_over()
    assert cluster.send(two, "/ok/two").headers["sandbox-gateway"] == "would-allow"
    headers = {"authorization": f"Bearer {one.setup.env['TEST_TOKEN']}"}
    assert cluster.send(one, "/ok", "PUT", body=bytes(3 << 20), headers=headers).status == 200
    assert cluster.send(one, "/no").status == 403
    one.flush()
    (seen,) = origin.seen
    assert seen.headers["authorization"] == "Bearer the-real-secret" and len(seen.body) == 3 << 20
    assert [event["url"] for event in cluster.refusals] == [origin.url("/no")]
    assert one.setup.env["https_proxy"] == f"http://127.0.0.1:{one.port}"
    assert one.setup.env["SSL_CERT_FILE"] in one.setup.files
    cluster.close()
    assert cluster.gateway.events(sandbox="one", violation=True)
    assert cluster.gateway.events(sandbox="two", probe=True)
    assert not verify(cluster.gateway.log).faults


def test_only_a_good_certificate_with_the_gateways_policy_links(cluster, origin):
    cluster.start(rules(origin))
    for options in ({"signer": Authority.ephemeral()}, {"days": -0.5}):
        with pytest.raises(LinkError, match="--client-ca"):
            cluster.attach("box", **options)
    with pytest.raises(LinkError, match="same policy"):
        cluster.attach("box", digest="0" * 64)
    cluster.attach("box")


def test_a_proxy_connection_needs_a_certificate_and_a_standing_link(cluster, origin):
    def served(identity):
        context = ssl.create_default_context(cafile=cluster.gateway.ca_file)
        context.set_alpn_protocols([PROXY_PROTOCOL])
        if identity:
            context.load_cert_chain(*identity)
        with (
            contextlib.suppress(ssl.SSLError, ConnectionError),
            socket.create_connection(("127.0.0.1", cluster.gateway.remote_port), PATIENCE) as sock,
            context.wrap_socket(sock, server_hostname=REMOTE_NAME) as tls,
        ):
            return tls.recv(1) == SERVED
        return False

    cluster.start(rules(origin))
    link = cluster.attach("box")
    assert served(cluster.identity("box"))
    assert not served(cluster.identity("other")) and not served(None)
    link.close()
    assert not served(cluster.identity("box"))


def test_a_cut_sandbox_stays_cut_when_it_links_again(cluster, origin):
    cluster.start(rules(origin, on_violation="quarantine"))
    bad, good = cluster.attach("bad"), cluster.attach("good")
    bad.hand_over()
    for path in ("/no", "/ok"):
        with contextlib.suppress(OSError):
            cluster.send(bad, path)
    assert not origin.seen
    with pytest.raises(LinkError, match="was cut"):
        cluster.attach("bad")
    good.close()
    cluster.attach("good")


def test_a_sandbox_carries_on_through_a_new_replica_with_the_same_ca(cluster, origin):
    cluster.start(rules(origin))
    link = cluster.attach("box")
    link.hand_over()
    assert cluster.send(link, "/ok/first").status == 200
    cluster.gateway.stop()
    with pytest.raises(OSError, match="502"):
        cluster.send(link, "/ok/between")
    cluster.start(rules(origin), cluster.gateway.remote_port)
    assert cluster.send(link, "/ok/second").status == 200
    assert [seen.path for seen in origin.seen] == ["/ok/first", "/ok/second"]
