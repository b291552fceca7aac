"""What one sandbox on a shared gateway must not do to the gateway, or to the others."""

import contextlib
import http.client
import os

import pytest

from sandbox_gateway.link.client import LinkError
from support.cluster import Cluster
from support.gateway import Gateway, policy
from support.origin import Origin
from support.run import Run

SECRET = "made-up-token-3Fg8Jk2Mn5Pq"
LOG = 64 << 10
FLOOD = 600


def flood(port, url, count=FLOOD):
    """How many requests are answered before one has to wait."""
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=3)
    answered = 0
    with contextlib.closing(client), contextlib.suppress(TimeoutError):
        for _ in range(count):
            try:
                client.request("GET", url)
                client.getresponse().read()
                answered += 1
            except ConnectionError:
                client.close()
    return answered


@pytest.mark.parametrize("path", ["/ok/", "/no/"], ids=["allowed", "refused"])
def test_a_flood_slows_its_own_sandbox_and_is_logged_whole(path, tmp_path):
    with Origin(tmp_path, tls=False) as origin:
        rules, url = [f"GET {origin.url('/ok')} -> allow"], origin.url(path + "x" * 1000)
        tight = policy(rules, network={"limits": {"log": LOG}})
        with (
            Gateway(tmp_path, policy(rules), env=origin.env) as gateway,
            Run(tmp_path, tight, gateway.address) as loud,
            Run(tmp_path, policy(rules), gateway.address) as other,
        ):
            loud.link.hand_over()
            other.link.hand_over()
            answered = flood(loud.port, url)
            assert "network.limits.log" in loud.refusals()[-1]["reason"]
            assert LOG / 2 < gateway.log.stat().st_size < 2 * LOG
            assert len(gateway.events(kind="request")) == answered
            assert flood(other.port, url) == FLOOD


def test_a_slowed_sandbox_is_served_again(tmp_path):
    text = policy(network={"limits": {"log": "4MiB"}})
    with Run(tmp_path, text) as run:
        run.link.hand_over()
        url = "http://a.example.com/" + "x" * 500
        # In short bursts, as each request past the limit takes over a second.
        bursts = (flood(run.port, url, 3) and run.refusals() for _ in range(3000))
        assert any(event["kind"] == "limit" for events in bursts for event in events or ())
        assert run.request("GET", url).status == 403


def test_look_ups_past_the_allowance_are_only_counted(tmp_path):
    with Run(tmp_path, policy(network={"limits": {"log": "1KiB"}})) as run:
        run.link.hand_over()
        for number in range(90):
            run.look_up(f"{number}.example.com")
        events = [event for event in run.refusals() if event["kind"] == "dns"]
    assert sum(event.get("count", 1) for event in events) == 90 and len(events) < 45


def test_a_remote_sandbox_is_slowed_too(tmp_path, origin):
    with Cluster(tmp_path, origin) as cluster:
        cluster.start(policy(network={"limits": {"log": LOG}}))
        relay = cluster.attach("box")
        relay.hand_over()
        assert 0 < flood(relay.port, "http://a.example.com/" + "x" * 1000) < 60


def test_a_log_that_can_block_is_not_taken_on(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with (
        open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)),
        Gateway(tmp_path, policy()) as gateway,
        Run(tmp_path, policy(), log=fifo),
        pytest.raises(LinkError, match="pipe"),
    ):
        Run(tmp_path, policy(), gateway.address, log=fifo)


@pytest.fixture
def keyed(tmp_path, origin):
    """A gateway that takes `key`, and the policy of a sandbox with more `domains`."""

    def text(credential, **domains):
        network = {"credentials": [{"env": "TOKEN", "for": origin.url("/"), **credential}]}
        return policy([f"GET {origin.url('/')} -> allow"], network=network, **domains)

    with contextlib.ExitStack() as stack:

        def start(key, **env):
            gateway = Gateway(tmp_path, text({"key": key}), env=origin.env | env)
            address = stack.enter_context(gateway).address
            return lambda **domains: stack.enter_context(
                Run(tmp_path, text({}, **domains), address)
            )

        yield start


def script(path, key):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {key}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("command", ["print-key", "sh -c ~/work/print-key", "sh -c $W/print-key"])
def test_a_sandbox_that_could_edit_the_key_command_is_turned_away(command, tmp_path, keyed):
    script(tmp_path / "work/print-key", SECRET)
    env = {"HOME": str(tmp_path), "W": f"{tmp_path}/work", "PATH": f"{tmp_path}/work:{os.defpath}"}
    attach = keyed({"command": command}, **env)
    with pytest.raises(LinkError, match="which the sandbox can write"):
        attach(filesystem={"write": [f"{tmp_path}/work"]})
    attach(filesystem={"write": [f"{tmp_path}/elsewhere"]})


@pytest.mark.parametrize("granted, sent", [("work", SECRET), ("elsewhere", "planted-key")])
def test_a_key_command_is_not_found_where_any_sandbox_wrote(granted, sent, tmp_path, origin, keyed):
    script(tmp_path / "bin/print-key", SECRET)
    path = f"{tmp_path}/work:{tmp_path}/bin:{os.defpath}"
    attach = keyed({"command": "print-key", "ttl": "1ms"}, PATH=path)
    attach(filesystem={"write": [f"{tmp_path}/{granted}"]}).link.detach()
    script(tmp_path / "work/print-key", "planted-key")
    later = attach()
    later.link.hand_over()
    later.request("GET", origin.url("/"))
    assert origin.seen[0].headers["authorization"] == f"Bearer {sent}"


@pytest.mark.parametrize("right, folder", [("write", "links"), ("read", "keys")])
def test_a_grant_that_holds_the_key_file_must_hide_it(right, folder, tmp_path, keyed):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/token").write_text(SECRET)
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/token").symlink_to("../keys/token")
    attach, grant = keyed({"file": str(link)}), {right: [str(tmp_path / folder)]}
    with pytest.raises(LinkError, match="filesystem.absent"):
        attach(filesystem=grant)
    attach(filesystem={**grant, "absent": [str(link)]})


def test_the_gateways_key_variable_is_not_passed_in(keyed):
    attach = keyed({"env": "REAL_KEY"}, REAL_KEY=SECRET)
    with pytest.raises(LinkError, match="REAL_KEY holds a real key"):
        attach(process={"env": ["REAL_KEY"]})
    attach(process={"env": ["OTHER"]})
