"""Keys that a cloud's library makes: SigV4 and OAuth, as ordinary credentials."""

import asyncio
import base64
import json
import sys

import pytest

from sandbox_gateway.inspect.clouds.sigv4 import Signature
from sandbox_gateway.inspect.keys import Keys
from sandbox_policy import sealed
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from support.backends import JSON, in_place_of_providers
from support.clouds import AWS, BUCKET, DOCUMENTS, EVENT_STREAM, Clouds, frame, is_signed
from support.gateway import policy, until

URL = f"https://{BUCKET}"


def with_key(key, scope=f"{BUCKET}/open", entry=None, **domains):
    credential = {"env": "TOKEN", "for": scope, "key": key, **(entry or {})}
    return policy([f"ANY {BUCKET}/ -> allow"], network={"credentials": [credential]}, **domains)


@pytest.fixture
def clouds(tmp_path):
    with Clouds(tmp_path) as server, in_place_of_providers(server) as env:
        server.env = env
        yield server


def test_a_request_in_scope_is_signed_again_and_no_secret_comes_back(clouds, keyed):
    def echo(seen):
        if seen.path.endswith("stream"):
            return 200, EVENT_STREAM, [frame("e", dict(seen.headers))]
        said = {"x-echo": seen.headers["authorization"] or ""}
        return 200 if is_signed(seen, "s3") else 403, said, str(seen.headers).encode()

    clouds.handler = echo
    session = keyed(with_key({"cloud": "aws", "env": "AWS_JSON"}), clouds.env)
    own = {"authorization": "AWS4-HMAC-SHA256 mine", "x-amz-security-token": "mine"}
    unread = {"x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-meta-a": "b  c"}
    replies = [
        session.request("GET", f"{URL}/open/a%20b//c?prefix=a%2Fb&X-Amz-Signature=mine", None, own),
        session.request("PUT", f"{URL}/open/x?uploads", b"hashed"),
        session.request("PUT", f"{URL}/open/x", b"x" * 200_000, unread),
    ]
    assert [reply.status for reply in replies] == [200] * 3
    assert "mine" not in clouds.seen[0].path + str(clouds.seen[0].headers)
    replies.append(session.request("GET", f"{URL}/open/stream"))
    for reply, seen in zip(replies, clouds.seen, strict=True):
        shown = f"{reply.headers}{reply.body}{session.events}"
        assert "SignedHeaders" in shown
        assert not any(s in shown for s in (*AWS.values(), seen.headers["authorization"][-64:]))

    from botocore.eventstream import EventStreamBuffer

    (buffer := EventStreamBuffer()).add_data(replies[-1].body)
    assert set(json.loads(next(buffer).payload)["x-amz-security-token"]) == {"*"}

    assert session.request("GET", f"{URL}/closed").status == 403
    assert "authorization" not in clouds.seen[-1].headers
    clouds.seen.clear()
    for header, value, said in [
        ("x-amz-copy-source", "payroll/all", b"names an object that no rule has judged"),
        ("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD", b"chunked signing"),
    ]:
        assert said in session.request("PUT", f"{URL}/open/x", b"", {header: value}).body
    assert b"no rule" in session.request("PUT", f"{URL}/open/x?X-Amz-Copy-Sourc%65=p/a").body
    assert clouds.seen == []


def test_a_signature_is_masked_wherever_the_reply_is_cut():
    value = base64.b16encode(bytes(range(32))).lower()
    text = b"<s>ab" + value + b"</s>12"
    for cut in range(len(text)):
        mask = Signature(value)
        out = mask.feed(text[:cut]) + mask.feed(text[cut:]) + mask.end()
        assert out == text.replace(value, b"*" * 64)


@pytest.mark.parametrize("vendor", ["google", pytest.param("azure", marks=pytest.mark.long)])
def test_a_token_is_fetched_and_renewed_before_it_ends(clouds, keyed, vendor):
    def echo(seen):
        if seen.headers["host"] != BUCKET:
            return clouds.answer(seen)
        return 200, JSON, seen.headers["authorization"].encode()

    clouds.handler, clouds.lifetime = echo, 3
    key = {"cloud": vendor, "env": f"{vendor.upper()}_JSON", "scope": "https://s.example/.default"}
    session = keyed(with_key(key), clouds.env)
    clouds.lifetime = 3600
    assert b"s.example" in clouds.seen[-1].body

    def is_renewed():
        assert session.request("GET", f"{URL}/open").body.rstrip(b"*") == b"Bearer "
        return len(clouds.tokens) == 2

    until(is_renewed)
    assert is_renewed()
    assert clouds.calls[-1].headers["authorization"] == f"Bearer {clouds.tokens[1]}"


def load(text, env):
    asyncio.run(Keys(parse_policy(text), env).load())


@pytest.mark.long
def test_a_failed_login_quotes_nothing(clouds):
    wrong = json.dumps({**DOCUMENTS["google"], "client_secret": "wrong-secret"})
    with pytest.raises(PolicyError, match=r"got no key \(RefreshError\)") as raised:
        load(with_key({"cloud": "google", "env": "J"}), {**clouds.env, "J": wrong})
    assert b"wrong-secret" in clouds.seen[-1].body and "wrong-secret" not in str(raised.value)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(PolicyError, match=r"pip install '\.\[aws\]'"):
        load(with_key({"cloud": "aws", "env": "J"}), {"J": json.dumps(AWS)})


def test_a_login_that_a_sandbox_could_write_or_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = Keys(parse_policy(with_key({"cloud": "aws", "profile": "p"})))
    keys.keep_from(
        parse_policy(policy(filesystem={"read": ["~"], "absent": ["~/.aws", "~/.boto"]}))
    )
    for other, said in [
        ({"filesystem": {"read": ["~"]}}, "a key file of the shared"),
        ({"filesystem": {"read": ["~/.aws/sso"]}}, "a key file of the shared"),
        ({"filesystem": {"write": ["~"], "absent": ["~/.aws", "~/.boto"]}}, "could write"),
        ({"process": {"env": ["AWS_SESSION_TOKEN"]}}, "holds a real key"),
    ]:
        with pytest.raises(PolicyError, match=said):
            keys.keep_from(parse_policy(policy(**other)))


@pytest.mark.parametrize(
    "scope, service, region",
    [
        (BUCKET, "s3", "eu-west-1"),
        ("b.s3.dualstack.us-gov-west-1.amazonaws.com", "s3", "us-gov-west-1"),
        ("dynamodb-fips.us-east-1.amazonaws.com", "dynamodb", "us-east-1"),
        ("id.execute-api.cn-north-1.amazonaws.com.cn", "execute-api", "cn-north-1"),
    ],
)
def test_the_host_gives_the_service_and_the_region(scope, service, region):
    made = parse_policy(with_key({"cloud": "AWS"}, f"{scope}/"))
    assert made.keys[0].cloud == sealed.Cloud("aws", "", region, service)
    assert sealed.from_json(sealed.to_json(made)).keys == made.keys


@pytest.mark.parametrize(
    "text, said",
    [
        (with_key({"cloud": "aws"}, "store.example.com/"), "needs one service"),
        (with_key({"cloud": "aws"}, "sts.eu-west-1.amazonaws.com/"), "keys of its own"),
        (with_key({"cloud": "aws", "profile": "p", "file": "/k"}), "part of the host's login"),
        (with_key({"cloud": "aws"}, entry={"pass-own": True}), "has its own headers"),
        (with_key({"cloud": "aws"}, process={"env": ["AWS_SECRET_ACCESS_KEY"]}), "a real key"),
        (with_key({"cloud": "azure"}), "needs a scope"),
        (with_key({"env": "K", "region": "r"}), "only for a key with `cloud: aws`"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_key_is_named(text, said):
    with pytest.raises(PolicyError, match=said):
        parse_policy(text)
