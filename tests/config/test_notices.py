"""A value that loads and does nothing gets a notice, and the spelling that it gives gets none."""

import subprocess
import sys

import pytest

from sandbox_policy.notices import notices
from support.authoring import sealed


def backend(**keys):
    return {"backends": [{"api": "openai", "models": ["m"], **keys}]}


def credential(**keys):
    return {"credentials": [{"env": "T", "for": "h.test/", **keys}]}


def rule(text):
    return {"rules": [text]}


@pytest.mark.parametrize(
    ("domain", "idle", "words", "working"),
    [
        (
            "process",
            {"daemons": {"allow": ["*"]}},
            "`daemons: allow`",
            {"daemons": "allow"},
        ),
        ("process", {"daemons": {"allow": ["/usr/bin/tmux"]}}, "[tmux]", {"daemons": "deny"}),
        ("process", {"daemons": {"allow": ["a,b"]}}, "[a, b]", {"daemons": {"allow": ["a", "b"]}}),
        ("process", {"env": ["PATH=$PATH:/x"]}, "as `PATH`", {"env": ["PATH", "PS1=$ "]}),
        ("filesystem", {"read": ["/a:/b"]}, "entry of its own", {"read": ["/a", "/b"]}),
        ("filesystem", {"read": ["data:ro"]}, "or mode", {"read": ["data", "logs/10:30"]}),
        ("filesystem", {"write": ["a, b"]}, "entry of its own", {"write": ["a", "b c"]}),
        ("filesystem", {"read": ["/usr // tools"]}, "with `#`", {"read": ["/usr"]}),
        ("filesystem", {"read": ["/home/$USER/x"]}, "variables", {"read": ["~/x"]}),
        ("filesystem", {"read": ["!secret"]}, "`absent`", {"absent": ["secret"]}),
        ("filesystem", {"absent": ["**/*.{pem,key}"]}, "braces", {"absent": ["**/*.pem"]}),
        ("filesystem", {"absent": ["key[0-9]"]}, "brackets", {"absent": ["key?"]}),
        ("filesystem", {"absent": ["conf\\key"]}, "with `/`", {"absent": ["conf/key"]}),
        ("filesystem", {"read": ["a/b"], "absent": ["a"]}, "grants nothing", {"read": ["a/b"]}),
        (
            "filesystem",
            {"write": ["a/.env"], "absent": ["**/.env"]},
            "grants nothing",
            {"write": ["a"], "absent": ["**/.env"]},
        ),
        ("network", rule("GET h.test/?k=* -> deny"), "only a star", rule("GET h.test/* -> deny")),
        ("network", rule("GET h.test/{id} -> deny"), "write `*`", rule("GET h.test/* -> deny")),
        (
            "network",
            rule("POST h.test/ graphql=query,mutation -> allow"),
            "`*` for all",
            rule("POST h.test/ graphql=query,* -> allow"),
        ),
        ("network", rule("POST api.x.ai/ -> ask"), "never asks", rule("POST h.test/ -> ask")),
        ("network", credential(**{"for": "h.test/{org}"}), "write `*`", credential()),
        (
            "network",
            credential(key={"env": "T", "ttl": "1m"}),
            "`command`",
            credential(key={"file": "t", "ttl": "1m"}),
        ),
        (
            "network",
            {"limits": {"body": "1MiB"}},
            "inspects none",
            {"limits": {"body": "1MiB"}} | rule("POST h.test/ tools=a -> allow"),
        ),
        ("inference", backend(models=["a,b"]), "list each", backend(models=["a", "b.*"])),
        ("inference", backend(routes=["GET /v1/{id}"]), "`*`", backend(routes=["GET /v1/*"])),
        ("inference", {"backends": backend()["backends"] * 2}, "one entry", backend()),
        ("inference", {"budget": {"tokens": 5}}, "none", {"budget": {"tokens": 5}} | backend()),
    ],
)
def test_an_idle_value_gets_a_notice(domain, idle, words, working):
    (notice,) = notices(sealed(**{domain: idle}))
    assert notice.startswith(f"{domain}.") and words in notice
    assert notices(sealed(**{domain: working})) == []


def test_an_odd_name_that_exists_gets_none(tmp_path):
    policy = sealed(filesystem={"read": [f"{tmp_path}/[id]/later"]})
    assert notices(policy)
    (tmp_path / "[id]").mkdir()
    assert notices(policy) == []


def test_a_notice_is_plain_text_and_repeats_no_value():
    (path, value) = notices(sealed(filesystem={"read": ["/\x1b:/b"]}, process={"env": ["A=pa$S"]}))
    assert path.isprintable() and "pa$S" not in value


def test_notices_need_neither_yaml_nor_pydantic():
    code = "import sys, sandbox_policy.notices; print({'yaml', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_root_is_told_of_a_low_port_that_leads_to_the_host(tmp_path):
    def told(place, user="root"):
        domains = {"filesystem": {"rootfs": str(tmp_path)}, "process": {"user": user}}
        return notices(sealed(f"GET http://{place}/ -> allow", **domains))

    assert "localhost:80 leads to the host" in told("localhost")[0]
    assert told("localhost:8000") == told("a.test") == told("localhost", "sandbox") == []
