"""`policy explain` and a live gateway give the same answer."""

import argparse
import random
from contextlib import closing

from sandbox_tools.commands import policy_explain
from support.gateway import policy
from support.keyed import Keyed

METHODS = ["GET", "HEAD", "POST", "DELETE", "PUT"]
SEGMENTS = ["a", "a", "b", "A", "a%2Fb", "..", "a;x", "%00", "git-upload-pack", "x" * 1100]
QUERIES = [
    "",
    "",
    "",
    "?k=1",
    "?_method=DELETE",
    "?%5Fmethod=put",
    "?a;.method=GET",
    "?query=%7Ba%7D",
]
HEADERS = [{}, {}, {}, {"X-HTTP-Method-Override": "DELETE"}, {"x_http_method": "get, post"}]
ENDS = ["-> allow"] * 4 + ["-> deny", "-> drop", "refs=main -> allow"]


def rule(rng, origin):
    methods = ",".join(rng.sample([*METHODS, "ANY"], 2))
    path = "/".join(rng.choices(["a", "b", "*"], k=rng.randrange(3)))
    tail = rng.choice(["", "", "", "$", "?k=1"])
    return f"{methods} {origin.url('/' + path)}{tail} {rng.choice(ENDS)}"


def test_on_generated_policies_and_requests(origin, tmp_path, capsys):
    rng, reasons, file = random.Random(12), [], tmp_path / "policy.json"
    parser = argparse.ArgumentParser()
    policy_explain.add_arguments(parser)
    for _ in range(10):
        rules = [rule(rng, origin) for _ in range(5)]
        file.write_text(policy(rules, network={"limits": {"url-length": "1KiB"}}))
        with closing(Keyed(tmp_path, file.read_text(), origin.env)) as gateway:
            for body in [None] * 19 + [b"0000"] * 6:
                method, headers = rng.choice(METHODS), rng.choice(HEADERS)
                headers = headers | {"Content-Length": "4"} if body else headers
                path = "/".join(rng.choices(SEGMENTS, k=rng.randrange(3)))
                url = origin.url(f"/{path}{rng.choice(QUERIES)}")
                flags = [f"--header={name}: {value}" for name, value in headers.items()]
                status = policy_explain.run(parser.parse_args([str(file), method, url, *flags]))
                said = capsys.readouterr().out
                reply = gateway.request(method, url, body, headers)
                reason = reply.headers["sandbox-gateway-reason"]
                if status == 0 and body and "its body is checked too" in said:
                    continue
                assert status == (reason is not None), (rules, said, reason)
                assert reason is None or f": {reason}" in said, (rules, said, reason)
                reasons.append(reason or "passed")
    for kind in ("passed", "read as", "url-length", "no rule", "denied", "refs=", "single reading"):
        assert any(kind in reason for reason in reasons), kind


def test_on_a_get_with_a_body(tmp_path):
    file, parser = tmp_path / "policy.json", argparse.ArgumentParser()
    policy_explain.add_arguments(parser)
    file.write_text(policy(["GET,POST a.test/search -> allow", "GET a.test/ -> allow"]))
    for url, status in (("a.test/search", 0), ("a.test/other", 1)):
        args = parser.parse_args([str(file), "GET", url, "--header=Content-Length: 4"])
        assert policy_explain.run(args) == status
