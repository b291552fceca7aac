"""These are decisions on text: nothing is resolved or dialled."""

import pytest

from sandbox_policy import Decider


@pytest.mark.parametrize(
    "ip",
    [
        *("127.0.0.9", "0.0.0.0", "10.9.8.7", "172.20.0.1", "192.168.1.1", "169.254.3.4"),
        *("100.64.0.1", "198.18.0.1", "224.0.0.1", "255.255.255.255", "192.0.0.8"),
        *("::", "::1", "fe80::1%lo", "fd00::1", "fec0::1", "ff02::1", "::10.0.0.1"),
        *("::ffff:127.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "2001::1"),
    ],
)
def test_a_name_may_not_resolve_inward(make_policy, ip):
    assert "network.private" in Decider(make_policy()).address_refusal("a.test", 443, ip)
    opened = Decider(make_policy(private=["0.0.0.0/0", "::/0"]))
    assert opened.address_refusal("a.test", 443, ip) is None


@pytest.mark.parametrize("ip", ["11.22.33.44", "2a00::1", "64:ff9b::11.22.33.44"])
def test_a_public_address_passes_unless_it_is_this_machine(make_policy, ip):
    decider = Decider(make_policy())
    assert decider.address_refusal("a.test", 443, ip) is None
    assert "this machine" in decider.address_refusal("a.test", 443, ip, own=True)


def test_a_denied_address_stays_denied_under_any_name(make_policy):
    decider = Decider(make_policy(["ANY 10.1.0.5/ -> deny"], private=["10.1.0.0/16"]))
    assert decider.address_refusal("a.test", 8443, "10.1.0.6") is None
    assert "a rule denies" in decider.address_refusal("a.test", 8443, "::ffff:10.1.0.5")


def test_localhost_and_an_address_allow_only_themselves(make_policy):
    decider = Decider(make_policy())
    assert decider.address_refusal("localhost", 80, "::1") is None
    assert decider.address_refusal("localhost", 80, "10.0.0.1")
    assert decider.address_refusal("10.0.0.1", 80, "10.0.0.1") is None
    assert decider.address_refusal("10.0.0.1", 80, "10.0.0.2")


def test_another_name_does_not_reach_a_local_backend(make_policy):
    backend = {"api": "openai", "url": "http://localhost:8080/v1", "models": ["*"]}
    decider = Decider(make_policy(backends=[backend], private=["127.0.0.0/8"]))
    assert decider.address_refusal("a.test", 8081, "127.0.0.1") is None
    assert "pinned" in decider.address_refusal("a.test", 8080, "127.0.0.1")


def test_only_names_that_could_be_allowed_resolve(make_policy):
    rules = ["GET *.a.test/ -> allow", "GET b.test/ -> deny", "GET c.test/x -> ask"]
    decider = Decider(make_policy(rules, tunnels=["db.test:5432"]))
    names = ["x.y.a.test", "a.test", "b.test", "c.test", "db.test", "x.db.test"]
    assert list(filter(decider.could_allow, names)) == ["x.y.a.test", "c.test", "db.test"]
