"""Mounts, mapped ports, `daemons: allow` and `debug`: their spellings, and their seals."""

import pytest

from sandbox_policy import PolicyError, parse_policy
from sandbox_policy.sealed import Mount, from_json, to_json


def load(filesystem="", network="", process=""):
    text = f"filesystem: {{{filesystem}}}\nnetwork: {{{network}}}\nprocess: {{{process}}}\n"
    policy = parse_policy(text + "inference: {}\n", workdir="/srv/p")
    assert from_json(to_json(policy))._replace(source=None) == policy._replace(source=None)
    return policy


def test_mounts_are_sealed_with_absolute_paths():
    policy = load("mounts: [{from: .env.sandbox, at: .env}, {from: /a/../b, at: /c/, write: true}]")
    assert policy.filesystem.mounts == (
        Mount("/b", "/c", True),
        Mount("/srv/p/.env.sandbox", "/srv/p/.env", False),
    )


def test_ports_are_mapped_quoted_or_not():
    network = load(network='publish: [3000, "8080:3000", 0:3000, 0:4000, 22:23]').network
    assert network.published == [(3000, 3000), (0, 3000), (0, 4000), (22, 23), (8080, 3000)]


def test_each_right_changes_the_seal_and_its_default_does_not():
    plain = load(network="publish: [3000]").digest
    assert load("mounts: []", "publish: [3000:3000]", "debug: false, daemons: deny").digest == plain
    debug, daemons = load(process="debug: true"), load(process="daemons: Allow")
    assert debug.process.debug and daemons.process.any_daemon
    assert len({debug.digest, daemons.digest, load().digest}) == 3


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"filesystem": "mounts: [{from: '*.env', at: a}]"}, "is a pattern"),
        ({"filesystem": "mounts: [{from: a, at: c}, {from: b, at: ./c}]"}, "two mounts are at"),
        ({"filesystem": "mounts: [{from: a}]"}, "at"),
        ({"network": "publish: [0]"}, "0:3000"),
        ({"network": "publish: ['80:0']"}, "not a port"),
        ({"network": "publish: ['80:']"}, "not a port"),
        ({"network": "publish: ['65536:80']"}, "not a port"),
        ({"network": "publish: ['0.0.0.0:80:80']"}, "always 127.0.0.1"),
        ({"network": "publish: [80, '80:81']"}, "both 80 and 81"),
        ({"network": "publish: ['0:80'], tunnels: ['localhost:80']"}, "also a port of the host"),
        ({"process": "daemons: all"}, "`allow`"),
    ],
)
def test_a_bad_value_is_named(sections, said):
    with pytest.raises(PolicyError, match=said):
        load(**sections)
