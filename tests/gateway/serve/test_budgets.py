"""Neither a second worker, nor a new link, nor another replica brings a second budget."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.backends import StandIn
from support.cluster import Cluster
from support.gateway import Gateway, policy, request_through, until

CALLS = 6


@pytest.fixture
def backend(tmp_path):
    with StandIn(tmp_path) as backend:
        yield backend


@pytest.fixture
def valkey(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "s"
    program = shutil.which("valkey-server")
    assert program, "valkey-server is not on PATH"
    command = [program, "--port", "0", "--unixsocket", path, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                until(lambda: probe.connect_ex(str(path)) == 0)
            yield f"unix://{path}"
        finally:
            server.kill()


def budgeted(backend):
    return policy(inference={"backends": [backend.entry("openai")], "budget": {"requests": CALLS}})


def spend(backend, ports, ca_file):
    """Make one call through each port, all at once. Returns how many reached the backend."""
    url, body = backend.call("openai")
    headers, before = {"content-type": "application/json"}, len(backend.seen)
    with ThreadPoolExecutor(8) as pool:
        call = "POST", url, json.dumps(body), headers
        list(pool.map(lambda port: request_through(port, ca_file, *call), ports))
    return len(backend.seen) - before


def test_listen_clients_have_one_budget_across_workers(tmp_path, backend):
    backend.handler = lambda seen: (200, {}, b"{}")  # They get no key, which it would ask for.
    with Gateway(tmp_path, budgeted(backend), env=backend.env, workers=2) as gateway:
        assert spend(backend, [gateway.port] * 30, gateway.ca_file) == CALLS


def test_a_remote_sandboxs_budget_follows_its_certificate(tmp_path, backend):
    with Cluster(tmp_path, backend) as cluster:
        cluster.start(budgeted(backend))
        for name, passed in (("one", CALLS), ("one", 0), ("two", CALLS)):
            relay = cluster.attach(name)
            relay.hand_over()
            assert spend(backend, [relay.port] * 10, cluster.gateway.ca_file) == passed
            relay.close()


def test_replicas_hold_one_budget_through_the_loss_of_one(tmp_path, backend, valkey):
    with Cluster(tmp_path, backend) as cluster:
        replicas, ports = [], []
        for _ in range(2):
            cluster.start(budgeted(backend), valkey=valkey)
            relay = cluster.attach("box")
            relay.hand_over()
            replicas.append(cluster.gateway)
            ports.append(relay.port)
        assert spend(backend, ports * 2, cluster.gateway.ca_file) == 4
        replicas[0].process.kill()
        assert spend(backend, ports[1:] * 10, cluster.gateway.ca_file) == CALLS - 4


def test_a_remote_sandboxs_budget_outlives_its_gateway_without_a_store(tmp_path, backend):
    with Cluster(tmp_path, backend) as cluster:
        cluster.start(budgeted(backend))
        link = cluster.attach("box")
        link.hand_over()
        assert spend(backend, [link.port] * 4, cluster.gateway.ca_file) == 4
        cluster.gateway.stop()
        cluster.start(budgeted(backend), cluster.gateway.remote_port)
        assert spend(backend, [link.port] * 10, cluster.gateway.ca_file) == CALLS - 4


def bounded(origin):
    """Room for `CALLS` posts."""
    return policy([f"POST {origin.url()} send={CALLS * 10_000 + 5000} -> allow"])


def post(origin, ports, ca_file):
    before, call = len(origin.seen), ("POST", origin.url("/"), b"x" * 10_000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda port: request_through(port, ca_file, *call), ports))
    return len(origin.seen) - before


def test_listen_clients_have_one_bound_across_workers(tmp_path, origin):
    with Gateway(tmp_path, bounded(origin), env=origin.env, workers=2) as gateway:
        assert post(origin, [gateway.port] * 30, gateway.ca_file) == CALLS


@pytest.mark.long
def test_replicas_hold_one_bound(tmp_path, origin, valkey):
    with Cluster(tmp_path, origin) as cluster:
        ports = []
        for _ in range(2):
            cluster.start(bounded(origin), valkey=valkey)
            relay = cluster.attach("box")
            relay.hand_over()
            ports.append(relay.port)
        assert post(origin, ports * 10, cluster.gateway.ca_file) == CALLS


@pytest.mark.long
def test_a_remote_sandboxs_bound_outlives_its_gateway_without_a_store(tmp_path, origin):
    with Cluster(tmp_path, origin) as cluster:
        cluster.start(bounded(origin))
        link = cluster.attach("box")
        link.hand_over()
        assert post(origin, [link.port] * 4, cluster.gateway.ca_file) == 4
        cluster.gateway.stop()
        cluster.start(bounded(origin), cluster.gateway.remote_port)
        assert post(origin, [link.port] * 10, cluster.gateway.ca_file) == CALLS - 4
