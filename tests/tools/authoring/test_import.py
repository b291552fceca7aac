import itertools
import json
import random
import re

import pytest
import yaml

from sandbox_policy.load.loader import parse_policy
from sandbox_tools.authoring.peers.source import carry
from support.authoring import action, cli

ANY_PROGRAM = [{"path": "/**"}]


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def convert(data, strict=False):
        (tmp_path / "peer.json").write_text(json.dumps(data))
        draft = carry("peer.json", strict=strict)
        return parse_policy(draft.text("peer.json")), "\n".join(draft.report())

    return convert


def srt(network=None, filesystem=None, **more):
    return {"network": network or {}, "filesystem": filesystem or {}, **more}


def openshell(*endpoints, binaries=ANY_PROGRAM, **more):
    full = [{"host": "h.test", "port": 443, "protocol": "rest", **e} for e in endpoints]
    group = {"endpoints": full, "binaries": binaries}
    return {"version": 1, "network_policies": {"group": group}, **more}


def rules(policy):
    return [str(rule) for rule in policy.network.rules]


def test_srt_denies_come_first_on_every_allowed_port(convert):
    network = {"allowedDomains": ["*.a.test", "x.a.test:80", "b.test:22"]}
    policy, _ = convert(srt(network | {"deniedDomains": ["x.a.test", "*:22"]}))
    assert rules(policy) == [
        "ANY http://x.a.test/ -> deny",
        "ANY x.a.test/ -> deny",
        "ANY *.a.test/ -> allow",
        "ANY http://x.a.test/ -> allow",
    ]


@pytest.mark.parametrize(
    "limit",
    [
        {"deniedDomains": ["*"]},
        {"deniedResolvedAddresses": ["93.184.0.0/16"]},
        {"mitmProxy": {"socketPath": "/s", "domains": ["a.test"]}},
        {"httpProxyPort": 8080},
    ],
)
def test_srt_hosts_behind_a_limit_we_lack_stay_shut(convert, limit):
    network = {"allowedDomains": ["a.test"]}
    assert action(convert(srt(network))[0], "GET https://a.test/") == "allow"
    assert action(convert(srt(network | limit))[0], "GET https://a.test/") == "deny"


def test_srt_paths(convert, tmp_path):
    paths = {
        "denyRead": ["secrets", "**/*.pem"],
        "allowRead": ["secrets/public"],
        "allowWrite": [".", "/tmp", "/data/*.log", "vendor/cache", "/cache/**"],
        "denyWrite": ["vendor", "/etc/shadow"],
    }
    policy, report = convert(srt(filesystem=paths, allowPty=True))
    assert set(policy.filesystem.write) == {str(tmp_path), "/cache"}
    assert f"{tmp_path}/vendor" in policy.filesystem.read
    assert "/etc/shadow" not in policy.filesystem.read
    assert policy.filesystem.absent == (f"{tmp_path}/**/*.pem", f"{tmp_path}/secrets")
    for words in ("/data/*.log", "vendor/cache", "allowPty", "warning: denyWrite"):
        assert words in report
    policy, report = convert(srt(filesystem=paths), strict=True)
    assert not policy.filesystem.write and "warning" not in report


def test_srt_workspace_inside_a_denied_folder_needs_its_allow_read(convert, tmp_path):
    paths = {"denyRead": [str(tmp_path.parent)], "allowWrite": ["."]}
    shut = convert(srt(filesystem=paths))[0].filesystem
    assert (shut.read, shut.write) == (("/usr",), ())
    opened = convert(srt(filesystem=paths | {"allowRead": ["."]}))[0].filesystem
    assert (opened.write, opened.absent) == ((str(tmp_path),), ())


def test_srt_credentials_and_model_hosts(convert):
    variables = [
        {"name": "TOKEN", "mode": "mask", "injectHosts": ["a.test"]},
        {"name": "PART", "mode": "mask", "extract": "(.)"},
        {"name": "LANG", "mode": "deny"},
    ]
    credentials = {"envVars": variables, "files": [{"path": "/k", "mode": "mask"}]}
    network = {"allowedDomains": ["a.test", "b.test", "api.anthropic.com"]}
    policy, report = convert(srt(network, credentials=credentials))
    (credential,) = policy.network.credentials
    assert (credential.env, [scope.host for scope in credential.scopes]) == ("TOKEN", ["a.test"])
    assert policy.filesystem.absent == ("/k",) and "LANG" not in policy.process.env
    assert "PART" in report and "a backend for api.anthropic.com" in report


def test_openshell_rules(convert):
    allows = [
        {"method": "GET", "path": "/repos/*/issues"},
        {"method": "POST", "path": "/jobs/**", "query": {"mode": {"any": ["a", "b"]}}},
        {"method": "GET", "path": "/files/*.txt"},
        {"method": "GET", "path": "/files/?.md"},
    ]
    policy, report = convert(
        openshell(
            {"rules": [{"allow": allow} for allow in allows]},
            {"host": "**.docs.test", "access": "read-only", "protocol": "REST"},
            {"host": "*.one.test", "access": "full"},
            {"host": "full.test", "access": "full", "path": "/v1/**"},
            {"host": "ws.test", "protocol": "websocket", "access": "full"},
            {"host": "db.test", "port": 5432, "protocol": "tcp"},
            {"deny_rules": [{"method": "*", "path": "/jobs/admin-*"}]},
            filesystem_policy={"include_workdir": True, "read_write": ["/etc"]},
        )
    )
    assert rules(policy) == [
        "ANY h.test/jobs/admin-*$ -> deny",
        "GET,HEAD h.test/repos/*/issues$ -> allow",
        "POST h.test/jobs/*?mode=a -> allow",
        "POST h.test/jobs/*?mode=b -> allow",
        "GET,HEAD h.test/files/*.txt$ -> allow",
        "GET,HEAD,OPTIONS *.docs.test/ -> allow",
        "ANY full.test/v1/* -> allow",
        "WS ws.test/ -> allow",
        "ANY *.*.one.test/ -> deny",
        "ANY *.one.test/ -> allow",
    ]
    assert policy.network.tunnels == (("db.test", 5432),)
    assert policy.filesystem.write == (policy.workdir,)
    assert all(words in report for words in ("/files/?.md", "/etc"))


@pytest.mark.parametrize(
    "endpoint",
    [
        {"host": "localhost"},
        {"host": "169.254.0.1"},
        {"host": "", "allowed_ips": ["10.0.0.0/8"]},
        {"host": "a?.h.test"},
        {"host": "*.test"},
        {"protocol": "json-rpc"},
        {"protocol": "websocket", "access": "read-only"},
        {"a_new_limit": 1},
        {"host": "h.test/ -> allow\n- ANY evil.test"},
    ],
)
def test_openshell_endpoints_that_would_widen_are_left_out_and_listed(convert, endpoint):
    policy, report = convert(openshell({"access": "full"} | endpoint))
    assert rules(policy) == []
    assert endpoint.get("host", "h.test") in report


def test_openshell_graphql_endpoint_alone_decides_its_path(convert):
    allows = [{"operation_type": "query"}, {"operation_type": "mutation", "fields": ["add*"]}]
    graphql = {"protocol": "graphql", "path": "/graphql", "rules": [{"allow": a} for a in allows]}
    assert rules(convert(openshell({"access": "full"}, graphql))[0]) == [
        "POST h.test/graphql$ graphql=add*,query -> allow",
        "ANY h.test/graphql$ -> deny",
        "ANY h.test/ -> allow",
    ]
    graphql["deny_rules"] = [{"operation_type": "mutation", "fields": ["addAdmin"]}]
    assert rules(convert(openshell(graphql))[0])[0] == "POST h.test/graphql$ graphql=query -> allow"


def test_openshell_binaries_warn_or_leave_out(convert):
    data = openshell({"access": "full"}, binaries=[{"path": "/usr/bin/curl"}])
    policy, report = convert(data)
    assert rules(policy) and "warning: group was limited to binaries (/usr/bin/curl)" in report
    assert not rules(convert(data, strict=True)[0])
    assert not rules(convert(openshell({"access": "full"}, binaries=[]))[0])


def matches(glob, text, stop):
    regex = re.escape(glob).replace(r"\*\*", ".{0,}").replace(r"\*", f"[^{stop}]*")
    return re.fullmatch(regex, text) is not None


def openshell_allows(endpoints, method, host, path):
    def hits(rule):
        methods = ("*", method, "GET" if method == "HEAD" else "")
        return rule["method"] in methods and matches(rule["path"], path, "/")

    here = [e for e in endpoints if matches(e["host"], host, ".") and matches(e["path"], path, "/")]
    denied = any(hits(rule) for e in here for rule in e["deny_rules"])
    return not denied and any(hits(rule["allow"]) for e in here for rule in e["rules"])


def test_an_imported_openshell_policy_never_allows_more(convert):
    rng = random.Random(0)

    def rule():
        path = "/" + "/".join(rng.choices(["a", "ab", "*", "**", "**", "a*"], k=rng.randint(1, 3)))
        return {"method": rng.choice(["GET", "POST", "*"]), "path": path}

    hosts = ["h.test", "a.h.test", "a.b.h.test"]
    paths = ["/" + "/".join(p) for n in (1, 2, 3) for p in itertools.product(["a", "ab"], repeat=n)]
    carried = 0
    for _ in range(40):
        endpoints = [
            {
                "host": rng.choice([*hosts, "*.h.test", "**.h.test", "a.*.h.test", "*b.h.test"]),
                "path": rng.choice(["**", "**", "/a/**", "/*/a", "/a*/**"]),
                "rules": [{"allow": rule()} for _ in range(2)],
                "deny_rules": [rule() for _ in range(rng.randint(0, 1))],
            }
            for _ in range(3)
        ]
        policy, _ = convert(openshell(*endpoints))
        for method, host, path in itertools.product(["GET", "HEAD", "POST"], hosts, paths):
            if action(policy, f"{method} https://{host}{path}") == "allow":
                carried += 1
                assert openshell_allows(endpoints, method, host, path), (endpoints, method, path)
    assert carried > 200


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[1]", "neither"),
        ('{"network": {},\n "filesystem": {"denyRead": "x"}}', ":2: filesystem.denyRead"),
        ('{"network": {}, "filesystem": {},\n"network": {}}', ":2: `network` is given twice"),
        ("version: 2\nnetwork_policies: {}", ":1: version"),
        (yaml.dump(openshell({"port": "x"})), "port"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, words):
    (tmp_path / "peer").write_text(text)
    done = cli("policy", "import", tmp_path / "peer")
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_the_command_prints_the_policy_and_lists_the_rest_apart(tmp_path):
    text = json.dumps(srt({"allowedDomains": ["a.test"]}, ripgrep={}), indent="\t")
    (tmp_path / "peer").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    done = cli("policy", "import", "peer", cwd=tmp_path)
    assert rules(parse_policy(done.stdout)) == ["ANY a.test/ -> allow"]
    assert "ripgrep: no counterpart" in done.stderr


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (srt({"strictAllowlist": False}), "strictAllowlist"),
        (srt(credentials={"files": [{"path": "a", "mode": "deny", "odd": 1}]}), "files.odd"),
        (openshell({"access": "full"}, binaries=[{"path": "/**", "odd": 1}]), "binaries.odd"),
        (openshell({"access": "full", "tls": "skip"}), "group.endpoints.tls"),
        (openshell({"rules": [{"allow": {}, "odd": 1}]}), "rules.odd"),
        (openshell({"deny_rules": [{"path": "/a", "odd": 1}]}), "deny_rules.odd"),
        (openshell({"access": "read-only"}), "audit mode"),
        (openshell({"access": "full", "ports": [8443]}), "port 443"),
        (openshell({"access": "full", "rules": [{"allow": {}}]}), "h.test access"),
        ({"version": 1, "network_policies": {"g": {"endpoint": []}}}, "g.endpoint:"),
    ],
)
def test_nothing_in_a_peers_file_is_dropped_in_silence(convert, data, words):
    assert words in convert(data)[1]


def test_a_query_with_too_many_mixes_of_values_is_left_out_or_denied_whole(convert):
    def match(names):
        return {"method": "GET", "path": "/a", "query": {n: {"any": list("0123")} for n in names}}

    assert len(rules(convert(openshell({"rules": [{"allow": match("ab")}]}))[0])) == 16
    many = match("abcdef")
    policy, report = convert(openshell({"rules": [{"allow": many}], "deny_rules": [many]}))
    assert rules(policy) == ["GET,WS h.test/a$ -> deny"] and "broader deny" in report


def test_git_rules_and_host_patterns_are_kept(convert):
    git = [{"method": "GET", "path": "/**/info/refs*"}, {"method": "POST", "path": "/**/git-up*"}]
    wide = [{"host": host, "access": "full"} for host in ("*.a.test", "*.b.a.test", "*-eu.c.test")]
    policy, _ = convert(openshell({"rules": [{"allow": rule} for rule in git]}, *wide))
    passing = ["GET h.test/o/r.git/info/refs?service=x", "POST h.test/o/r/git-upload-pack"]
    passing += ["GET x.a.test/", "GET x.b.a.test/", "GET x-eu.c.test/"]
    refused = ["POST h.test/o/r/git-receive-pack", "GET x.y.a.test/", "GET y.x-eu.c.test/"]
    found = [r for r in passing + refused if action(policy, r.replace(" ", " https://")) == "allow"]
    assert found == passing


def test_a_backend_is_drafted_where_a_model_host_was_allowed(convert):
    allowed = ["*.anthropic.com", "api.groq.com", "*.openai.com", "*.amazonaws.com"]
    policy, report = convert(srt({"allowedDomains": allowed, "deniedDomains": ["api.openai.com"]}))
    assert [(b.url, b.key.env) for b in policy.inference.backends] == [
        ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
        ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    ]
    assert action(policy, "POST https://api.anthropic.com/v1/messages") == "allow"
    assert action(policy, "GET https://docs.anthropic.com/") == "allow"
    assert "the rest of api.anthropic.com" in report and "Set GROQ_API_KEY" in report
    assert "bedrock-runtime.us-east-1.amazonaws.com, under *.amazonaws.com" in report


def test_a_backend_opens_no_call_in_silence(convert):
    policy, report = convert(openshell({"host": "api.openai.com", "access": "read-only"}))
    assert not policy.inference.backends and "api.openai.com: no rule opens" in report
    one = [{"allow": {"method": "POST", "path": "/v1/responses"}}]
    data = openshell({"host": "api.openai.com", "rules": one})
    policy, report = convert(data)
    assert policy.inference.backends and "warning: only some paths of api.openai.com" in report
    assert not convert(data, strict=True)[0].inference.backends


def test_allowed_ips_become_private_ranges_with_a_warning(convert):
    data = openshell({"protocol": "tcp", "allowed_ips": ["10.0.0.0/8", "0.0.0.0/0", "x"]})
    policy, report = convert(data)
    assert (policy.network.tunnels, policy.network.private) == ((("h.test", 443),), ("10.0.0.0/8",))
    assert "warning: h.test was limited to allowed_ips" in report and "0.0.0.0/0" in report
    assert not convert(data, strict=True)[0].network.tunnels


def test_openshell_mcp_rules_keep_the_tools_that_no_deny_touches(convert):
    calls = [{"tool": {"any": ["read_*", "send_*"]}}, {"params": {"name": "search"}}]
    mcp = {
        "protocol": "mcp",
        "path": "/mcp",
        "rules": [{"allow": {"method": "tools/call", **call}} for call in calls],
        "deny_rules": [{"method": "tools/call", "tool": "send_mail"}],
    }
    policy, report = convert(openshell({"access": "full"}, mcp))
    assert rules(policy) == [
        "DELETE,GET,POST h.test/mcp$ tools=read_*,search -> allow",
        "ANY h.test/mcp$ -> deny",
        "ANY h.test/ -> allow",
    ]
    assert "tool send_*" in report and "warning" in report
    assert rules(convert(openshell(mcp), strict=True)[0]) == ["ANY h.test/mcp$ -> deny"]
    every = {"protocol": "mcp", "mcp": {"allow_all_known_mcp_methods": True}}
    for more in ({}, {"rules": [{"allow": {}}]}):
        policy, _ = convert(openshell(every | more), strict=True)
        assert rules(policy)[0] == "DELETE,GET,POST h.test/ tools=* -> allow"


def test_a_provider_profile_keeps_its_secret_but_a_models_key_goes_to_no_other_host(convert):
    def profile(*hosts):
        secret = {"env_vars": ["ONE", "TWO"], "auth_style": "header", "header_name": "x-key"}
        endpoints = [{"host": host, "port": 443, "access": "full"} for host in hosts]
        return {"id": "p", "credentials": [secret], "endpoints": endpoints, "binaries": ["/**"]}

    policy, report = convert(profile("h.test"))
    (credential,) = policy.network.credentials
    assert (credential.env, credential.header) == ("ONE", "x-key") and "TWO" in report
    policy, report = convert(profile("h.test", "api.anthropic.com"))
    assert policy.inference.backends and not policy.network.credentials and "ONE" in report


def test_a_clouds_host_gets_a_backend_if_it_says_enough(convert):
    hosts = ["bedrock-runtime.eu-west-1.amazonaws.com", "r.openai.azure.com"]
    policy, report = convert(srt({"allowedDomains": [*hosts, "aiplatform.googleapis.com"]}))
    found = [(backend.host, backend.api) for backend in policy.inference.backends]
    assert found == [(hosts[0], "bedrock"), (hosts[1], "azure")]
    assert action(policy, f"POST https://{hosts[0]}/model/m/invoke") == "allow"
    assert "aiplatform.googleapis.com: no rule opens" in report
