import json

import pytest

from sandbox_policy import sealed as types
from sandbox_policy.apis import ROUTES
from sandbox_policy.endpoints import endpoint
from sandbox_tools.authoring.diff import settings, widenings
from support.authoring import EMPTY, cli, sealed

READ = "GET api.example.com/ -> allow"
TOKEN = {"env": "TOKEN", "for": "api.example.com/a"}


def rules(*lines, **keys):
    return {"network": {"rules": list(lines), **keys}}


def backend(*lines, **keys):
    entry = {"api": "anthropic", "url": "https://llm.example.com", "models": ["m-*"], **keys}
    return {"inference": {"backends": [entry]}, **rules(*lines)}


def files(**keys):
    return {"filesystem": keys}


def process(**keys):
    return {"process": keys}


# Each is wider from left to right, and not from right to left.
ONE_WAY = [
    ({"runtime": "microvm"}, {"runtime": "gvisor"}, "kernel"),
    ({"require": ["log"]}, {}, "run with no log"),
    (files(read=["."]), files(write=["."]), "write /project"),
    (files(write=["."], read=["vendor"]), files(write=["."]), "write /project/vendor"),
    (files(read=["."], absent=["**/.env"]), files(read=["."], absent=[".env"]), "/x/.env"),
    (files(write=["."]), files(write=[".", ".git/hooks"]), "write /project/.git/hooks"),
    ({}, files(programs=["jq"]), "run jq"),
    ({}, files(home="agent"), "home agent"),
    ({}, files(devices=["/dev/kvm"]), "open /dev/kvm"),
    (rules("GET a.test/x$ -> allow"), rules("GET a.test/x -> allow"), "https://a.test/x/"),
    (rules("GET a.test/ -> ask"), rules("GET a.test/ -> allow"), "with no approval"),
    (rules("POST a.test/ tools=a* -> allow"), rules("POST a.test/ tools=a*,b -> allow"), "tool b"),
    (rules("POST a.test/ refs=* -> allow"), rules("POST a.test/ -> allow"), "no refs= check"),
    (
        rules("POST a.test/ refs=agent/* -> allow"),
        rules("POST a.test/ refs=refs/heads/agent/*,main -> allow"),
        "a push to refs/heads/main",
    ),
    (
        rules("POST a.test/ graphql=* -> allow"),
        rules("POST a.test/ graphql=*,query -> allow"),
        "GraphQL query",
    ),
    (rules(READ, private=["10.0.0.0/9"]), rules(READ, private=["10.0.0.0/8"]), "reach 10.128."),
    (rules("ANY 93.184.216.34/ -> deny", READ), rules(READ), "reach 93.184.216.34"),
    (
        rules("ANY localhost:443/ -> deny", READ, private=["127.0.0.0/8"]),
        rules(READ, private=["127.0.0.0/8"]),
        "reach 127.0.0.",
    ),
    (rules("ANY db.test:5432/ -> allow"), rules(tunnels=["db.test:5432"]), "db.test:5432, unread"),
    (rules(leaks={}), {}, "send a hidden file's secret unseen"),
    (rules(leaks={"find": ["hidden", "patterns"]}), rules(leaks={}), "a key of a known shape"),
    (rules(leaks={"canaries": [{"env": "BIRD"}]}), rules(leaks={}), "the canary $BIRD"),
    (rules(leaks={}), rules(leaks={"action": "ask"}), "send what is found"),
    ({}, rules(publish=[3000]), "port 3000"),
    ({}, rules(publish=["8080:3000"]), "port 8080, from 3000"),
    ({}, rules(publish=["0:3000"]), "a free port, from 3000"),
    ({}, {"process": {"daemons": "allow"}}, "leave any program running"),
    ({}, {"process": {"debug": True}}, "trace its own processes"),
    ({}, {"process": {"clipboard": True}}, "set your clipboard"),
    (
        {"filesystem": {"image": "/i"}},
        {"filesystem": {"image": "/i"}, "process": {"user": "root"}},
        "be root in the image",
    ),
    (
        {"filesystem": {"mounts": [{"from": "/a", "at": "/b"}]}},
        {"filesystem": {"mounts": [{"from": "/a", "at": "/b", "write": True}]}},
        "write /a at /b",
    ),
    (rules(READ), rules(READ, credentials=[TOKEN]), "api.example.com/a, with the secret"),
    (
        rules(READ, credentials=[TOKEN]),
        rules(READ, credentials=[TOKEN | {"for": "api.example.com/"}]),
        "with the secret from $TOKEN",
    ),
    (
        rules(READ, credentials=[TOKEN]),
        rules(READ, credentials=[TOKEN | {"pass-own": True}]),
        "a credential of its own to api.example.com/a",
    ),
    (backend(), backend(headers=["X-Session-Id"]), "x-session-id to https://llm.example.com"),
    (rules(limits={"body": "1MiB"}), {}, "past 1MiB"),
    (rules(limits={"ask": "1m"}), {}, "past 1m"),
    ({}, process(daemons={"allow": ["tmux"]}), "leave tmux running"),
    ({}, process(env=["HOME"]), "$HOME"),
    ({}, process(env=["CI=1"]), "CI=1"),
    ({}, process(syscalls={"allow": ["kcmp"]}), "call kcmp"),
    (process(syscalls={"deny": ["socket"]}), {}, "call socket"),
    (process(limits={"pids": 10}), process(limits={"pids": 11}), "past 10"),
    (process(limits={"cpu": 4}), {}, "cannot fully enforce cpu"),
    ({"inference": {"budget": {"tokens": 5}}}, {}, "past 5"),
    ({"on-violation": "quarantine"}, {"on-violation": "rebuild"}, "after a violation"),
    (
        {"on-violation": "quarantine"},
        {"on-violation": "quarantine", **rules("POST t.test/ -> drop")},
        "with no quarantine",
    ),
    ({}, backend(), "POST https://llm.example.com/v1/messages"),
    (backend(), backend(models=["m*"]), "with the model m"),
    (backend(api="openai"), backend(api="openai", routes=["WS /responses"]), "/responses"),
    (backend(), backend(key={"cloud": "google"}), "the key from your login (vendor google"),
    (backend(), backend(allow=["mcp"]), "with mcp"),
    (backend(), backend(routes=["GET /v1/files"]), "GET https://llm.example.com/v1/files"),
    (backend(), backend(key={"env": "KEY"}), "the key from $KEY"),
    (backend("GET llm.example.com/v1/models/m-1 -> deny"), backend(), "/v1/models/m-1"),
    (backend("POST llm.example.com/v1 -> ask"), backend(), "with no approval"),
]
BOTH_WAYS = [
    (files(rootfs="/a"), files(rootfs="/b")),
    ({}, files(image="/a.tar")),
    ({}, rules(proxy="/run/gateway.sock")),
    (rules(READ, credentials=[TOKEN]), rules(READ, credentials=[TOKEN | {"key": {"file": "/k"}}])),
    (rules(READ, credentials=[TOKEN]), rules(READ, credentials=[TOKEN | {"header": "x-key"}])),
    (rules(READ, credentials=[TOKEN]), rules(READ, credentials=[TOKEN | {"user": "u"}])),
    (backend(key={"command": "a"}), backend(key={"command": "b"})),
    (backend(), backend(api="openai")),
    (backend(api="bedrock"), backend(api="azure")),
    (backend(key={"env": "K"}), backend(key={"env": "K", "cloud": "google"})),
    (backend(key={"cloud": "google"}), backend(key={"cloud": "google", "scope": "s"})),
    (backend(), backend(url="https://llm.example.com/other")),
]
NEITHER_WAY = [
    (rules("GET a.test/a -> allow"), rules("GET a.test/a$ -> allow", "GET a.test/a/* -> allow")),
    (rules("GET a.test/ -> deny"), rules("GET a.test/ -> deny", "GET a.test/a -> allow")),
    (files(write=["."]), files(write=[".", "src", "./**"])),
    ({}, rules(credentials=[TOKEN], private=["10.0.0.0/8"])),
    (rules(READ, private=["10.0.0.0/8"]), rules(READ, private=["10.0.0.0/9", "10.128.0.0/9"])),
    (backend(), backend(models=["m-*", "m-1"])),
    (backend(key={"file": "/k"}), backend(key={"file": "/k", "ttl": "1h"})),
    (rules("POST t.test/ -> deny"), rules("POST t.test/ -> drop")),
]


def examples(old, new):
    return [widening.example for widening in widenings(sealed(**old), sealed(**new))]


@pytest.mark.parametrize(("old", "new", "example"), ONE_WAY, ids=[row[2] for row in ONE_WAY])
def test_a_widening_has_an_example_and_its_reverse_is_clean(old, new, example):
    assert example in "\n".join(examples(old, new))
    assert examples(new, old) == examples(new, new) == []


@pytest.mark.parametrize(("one", "other"), BOTH_WAYS)
def test_a_swap_widens_either_way(one, other):
    assert examples(one, other) and examples(other, one)


@pytest.mark.parametrize(("one", "other"), NEITHER_WAY)
def test_another_way_to_say_the_same_is_no_widening(one, other):
    assert examples(one, other) == examples(other, one) == []


def test_dropping_a_backend_can_open_its_host_to_a_wildcard():
    broad = "ANY *.example.com/ -> allow"
    found = examples(backend(broad), rules(broad))
    assert "GET https://llm.example.com/" in found


@pytest.mark.parametrize("api", ROUTES)
def test_every_built_in_route_is_sampled(api):
    from sandbox_tools.authoring.samples import backend_rules

    url = "https://llm.example.com/v1/projects/p/locations/l"
    (entry,) = sealed(**backend(api=api, url=url)).inference.backends
    hit = {endpoint(entry, *r.methods, "/" + "/".join(r.segments)) for r in backend_rules(entry)}
    assert hit >= {name for _, _, name in ROUTES[api]}


def test_a_new_key_cannot_be_added_without_teaching_diff():
    def fields(kind, prefix=""):
        for name, annotation in kind.__annotations__.items():
            nested = hasattr(annotation, "_fields")
            yield from fields(annotation, f"{prefix}{name}.") if nested else [prefix + name]

    by_search = {f"filesystem.{key}" for key in ("read", "write", "absent")}
    by_search |= {"network.rules", "network.private", "network.credentials", "inference.backends"}
    by_search |= {"network.tunnel_send", "network.locked"}
    assert set(fields(types.Policy)) == {
        *settings.COMPARED,
        *by_search,
        "workdir",
        "digest",
        "source",
        "bases",
        "ceilings",  # No file sets it.
    }
    assert types.Credential._fields == ("env", "key", "scopes", "header", "user", "pass_own")
    assert types.KeySource._fields == ("env", "file", "command", "ttl", "cloud")
    assert types.Backend._fields[6:] == ("key", "models", "allow", "routes", "headers")
    assert types.Rule._fields[7:11] == ("action", "tools", "refs", "graphql")
    assert types.Rule._fields[11:17] == ("lasts", "send", "marks", "ask_after", "age", "lock")
    assert types.Rule._fields[17:] == ("args", "listed")


def test_the_exit_status_is_for_ci(tmp_path):
    old, new, bad = (tmp_path / name for name in ("old", "new", "bad"))
    old.write_text(json.dumps(EMPTY))
    new.write_text(json.dumps(EMPTY | rules(READ)))
    bad.write_text("{}")
    done = cli("policy", "diff", old, new)
    assert done.returncode == 1
    assert "+ network.rules: GET https://api.example.com/\n" in done.stdout
    assert (
        json.loads(cli("policy", "diff", old, new, "--json").stdout)["widenings"][0]["after"]
        == READ
    )
    assert cli("policy", "diff", new, old).returncode == 0
    assert cli("policy", "diff", old, bad).returncode == 2
