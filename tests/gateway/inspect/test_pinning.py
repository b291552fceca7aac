import gzip
import json
import zlib

import pytest

from support.backends import JSON, KEY, MODELS, TEXT
from support.exits import EXITS
from support.gateway import policy, until
from support.origin import Origin

every_api = pytest.mark.parametrize("api", MODELS)


def message(reply):
    assert reply.headers["sandbox-gateway"] == "refused"
    body = json.loads(reply.body)
    assert body["type"] == "error"
    return body["error"]["message"]


@every_api
def test_the_agents_own_key_and_account_never_reach_the_backend(api, backend, pinned):
    url, document = backend.call(api)
    names = "authorization x-api-key x-goog-api-key api-key cookie openai-organization"
    names += " openai-project anthropic-workspace-id x-goog-user-project x-portkey-custom-host"
    own = dict.fromkeys(names.split(), "agents-own")
    query = "?key=agents-own&beta=true&%6bey=agents-own&alt=json;key=agents-own"
    reply = pinned(api).post(url + query, document, {**own, "anthropic-version": "2023-06-01"})
    assert reply.status == 200 and TEXT.encode() in reply.body
    (seen,) = backend.seen
    assert "agents-own" not in f"{seen.headers}{seen.path}"
    assert KEY in str(seen.headers)
    assert seen.path.endswith("?beta=true") and seen.headers["anthropic-version"] == "2023-06-01"
    assert seen.body == json.dumps(document).encode()


@pytest.mark.parametrize("name, value", [("x-api-key", "{}"), ("authorization", "Bearer {}")])
def test_an_anthropic_key_goes_in_the_clients_own_style(name, value, backend, pinned):
    pinned("anthropic").post(*backend.call("anthropic"), {name: value.format("placeholder")})
    assert backend.seen[0].headers[name] == value.format(KEY)


def test_a_subscription_token_goes_as_oauth(backend, pinned):
    backend.env["STAND_IN_KEY"] = "sk-ant-oat01-made-up"
    sent = {"x-api-key": "placeholder", "anthropic-beta": "a, b"}
    pinned("anthropic").post(*backend.call("anthropic"), sent)
    headers = backend.seen[0].headers
    assert (headers["authorization"], headers["x-api-key"]) == ("Bearer sk-ant-oat01-made-up", None)
    assert headers["anthropic-beta"] == "a,b,oauth-2025-04-20"


@every_api
def test_another_model_is_refused(api, backend, pinned):
    call = backend.call(api, model="other-1")
    gateway = pinned(api)
    reply = gateway.post(*call)
    assert reply.status == 403 and "'other-1' is not in" in message(reply)
    assert not backend.seen
    (event,) = until(lambda: gateway.events)
    assert (event["domain"], event["violation"], event["model"]) == ("inference", True, "other-1")
    assert pinned(api, models=["other-*"]).post(*call).status == 200


@pytest.mark.parametrize("model", ["gpt-a,other", "gpt-/../other", "gpt-\0", ["gpt-a"], None])
def test_a_glob_matches_only_one_plain_name(model, backend, pinned):
    reply = pinned("openai", models=["gpt-*"]).post(*backend.call("openai", {"model": model}))
    assert reply.status == 403 and not backend.seen


@every_api
def test_each_provider_side_exit_is_refused_until_it_is_named(api, backend, pinned):
    closed = pinned(api, models=["*"])
    opened = {}
    for _, feature, fields in (case for case in EXITS if case[0] == api):
        backend.seen.clear()
        reply = closed.post(*backend.call(api, fields))
        assert reply.status == 403 and f"for {feature} (" in message(reply)
        assert not backend.seen
        if feature not in opened:
            opened[feature] = pinned(api, models=["*"], allow=[feature])
        assert opened[feature].post(*backend.call(api, fields)).status == 200


@pytest.mark.parametrize("coding, compress", [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_is_read_and_sent_plain(coding, compress, backend, pinned):
    gateway, headers = pinned("openai"), {"content-encoding": coding}
    url, document = backend.call("openai")
    searching = json.dumps({**document, "web_search_options": {}}).encode()
    assert "web-search" in message(gateway.post(url, compress(searching), headers))
    assert gateway.post(url, compress(json.dumps(document).encode()), headers).status == 200
    (seen,) = backend.seen
    assert (json.loads(seen.body), seen.headers["content-encoding"]) == (document, None)


def test_a_body_that_cannot_be_read_one_way_is_refused(backend, pinned):
    gateway = pinned("openai", network={"limits": {"body": "64KiB"}})
    url, document = backend.call("openai")
    plain = json.dumps(document).encode()
    for body, coding, reason in [
        (plain, "zstd", "other than gzip"),
        (gzip.compress(gzip.compress(plain)), "gzip, gzip", "other than gzip"),
        (gzip.compress(plain) * 2, "gzip", "goes on after"),
        (gzip.compress(plain)[:-4], "gzip", "ends in the middle"),
        (gzip.compress(plain + b" " * 100_000), "gzip", "inflates past"),
        (plain[:-1] + b', "model": "gpt-test"}', "identity", "duplicate"),
        (b"[]", "identity", "not a JSON object"),
    ]:
        assert reason in message(gateway.post(url, body, {"content-encoding": coding}))
    assert gateway.post(url, plain + b" " * 100_000).status == 413
    assert not backend.seen


def test_the_backend_reads_the_body_as_the_type_that_was_checked(backend, pinned):
    other = {"content-type": "application/json; charset=utf-7"}
    assert pinned("openai").post(*backend.call("openai"), other).status == 200
    assert backend.seen[0].headers.get_all("content-type") == ["application/json"]


@pytest.mark.parametrize(
    "api, method, path",
    [
        ("anthropic", "POST", "/v1/messages/batches"),
        ("anthropic", "GET", "/v1/files"),
        ("anthropic", "GET", "/v1/organizations/api_keys"),
        ("openai", "GET", "/v1/responses/resp_1"),
        ("openai", "GET", "/v1/chat/completions"),
        ("openai", "DELETE", "/v1/models/gpt-test"),
        ("openai", "POST", "/v1/fine_tuning/jobs"),
        ("gemini", "POST", "/v1/models/gemini-test:batchGenerateContent"),
        ("gemini", "POST", "/v1/auth_tokens"),
    ],
)
def test_other_routes_open_only_when_the_backend_lists_them(api, method, path, backend, pinned):
    wildcard = [f"ANY https://*.example.com:{backend.port}/ -> allow"]
    reply = pinned(api, rules=wildcard).request(method, backend.url(path))
    assert reply.status == 403 and "not an inference route" in message(reply)
    assert not backend.seen
    listed = pinned(api, routes=[f"{method} {path}"])
    assert listed.request(method, backend.url(path + "?name=a%20b&key=own")).status == 200
    assert backend.seen[0].path == path + "?name=a%20b"


def test_json_on_a_listed_route_is_still_checked_and_an_upload_passes(backend, pinned):
    gateway = pinned("anthropic", routes=["POST /v1/messages/batches", "POST /v1/files"])
    form = {"content-type": "multipart/form-data; boundary=b"}
    batch = {"requests": [{"params": {"model": "other"}}]}
    for headers in (None, form):
        assert "'other'" in message(
            gateway.post(backend.url("/v1/messages/batches"), batch, headers)
        )
    assert gateway.post(backend.url("/v1/files"), b"--b\r\n\r\nx\r\n--b--", form).status == 200


def test_counting_tokens_passes_with_the_model_check(backend, pinned):
    gateway, url = pinned("anthropic"), backend.url("/v1/messages/count_tokens?beta=true")
    assert gateway.post(url, {"model": "claude-test"}).status == 200
    assert gateway.post(url, {"model": "other"}).status == 403
    assert gateway.request("GET", backend.url("/v1/models")).status == 200


def test_another_base_url_is_refused_and_a_wildcard_does_not_reach_a_model_host(
    tmp_path, backend, pinned
):
    hosts = ["api.openai.com", "docs.openai.com", "other.example.com"]
    with Origin(tmp_path, hosts) as other:
        gateway = pinned("openai", rules=[f"ANY *.openai.com:{other.port}/ -> allow"])
        _, document = backend.call("openai")
        statuses = [gateway.post(other.url("/v1/responses", h), document).status for h in hosts]
        assert statuses == [403, 200, 403]
        assert KEY not in str(other.seen[0].headers)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_refused(status, backend, pinned):
    elsewhere = {"location": "https://other.example.com/"}
    backend.routes["/v1/messages"] = lambda seen: (status, elsewhere, b"")
    reply = pinned("anthropic").post(*backend.call("anthropic"))
    assert (reply.status, reply.headers["location"]) == (403, None)
    assert "redirect" in message(reply)


def test_a_reply_that_is_not_modified_is_no_redirect(backend, pinned):
    backend.routes["/v1/models"] = lambda seen: (
        304 if seen.headers["if-none-match"] else 200,
        {},
        b"",
    )
    cached = {"if-none-match": '"1"'}
    assert pinned("anthropic").request("GET", backend.url("/v1/models"), None, cached).status == 304


def test_any_websocket_but_responses_is_refused_even_on_a_listed_route(backend, pinned):
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    upgrade["sec-websocket-key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    for routes in ([], ["WS /v1/realtime"]):
        gateway = pinned("openai", routes=routes)
        assert gateway.request("GET", backend.url("/v1/realtime"), None, upgrade).status == 403
    assert not backend.seen


def test_a_sandbox_can_continue_its_own_responses_and_not_anothers(backend, pinned):
    mine, another = pinned("openai"), pinned("openai")
    first = json.loads(mine.post(*backend.call("openai", {"input": "hi"})).body)
    call = backend.call("openai", {"input": "more", "previous_response_id": first["id"]})
    assert "stored-data" in message(another.post(*call))
    assert mine.post(*call).status == 200


def test_an_echoed_key_is_scrubbed_from_an_error(backend, pinned):
    backend.handler = lambda seen: (401, JSON, f'"bad key {seen.headers["x-api-key"]}"'.encode())
    reply = pinned("anthropic").post(*backend.call("anthropic"))
    assert (reply.status, reply.body) == (401, b'"bad key %s"' % (b"*" * len(KEY)))


class TestUnderACeiling:
    @pytest.fixture
    def start(self, backend, keyed):
        def start(own, above, budget=None, **options):
            inner = policy(inference={"backends": [backend.entry("openai", **own)]})
            outer = {"backends": [backend.entry("openai", **above)], "budget": budget or {}}
            env = {**backend.env, "HOST_SECRET": "not-for-any-sandbox"}
            return keyed(inner, env, ceiling=policy(inference=outer), **options)

        return start

    def test_the_key_is_the_ceilings_whatever_the_sandbox_names(self, backend, start):
        gateway = start({"key": {"env": "HOST_SECRET"}}, {})
        assert gateway.post(*backend.call("openai")).status == 200
        gateway = start({"key": {"env": "HOST_SECRET"}}, {"key": None})
        assert gateway.post(*backend.call("openai")).status == 401
        assert backend.seen[1].headers["authorization"] is None

    def test_a_model_and_a_feature_must_pass_both(self, backend, start):
        wide = {"models": ["*"], "allow": ["web-search"]}
        calls = backend.call("openai", model="other"), backend.call("openai", {"enable_search": 1})
        for own, above, status in [(wide, {}, 403), ({}, wide, 403), (wide, wide, 200)]:
            gateway = start(own, above)
            assert [gateway.post(*call).status for call in calls] == [status] * 2

    def test_the_smaller_budget_holds(self, backend, start):
        gateway = start({}, {}, {"requests": 1})
        assert [gateway.post(*backend.call("openai")).status for _ in range(2)] == [200, 403]

    def test_an_unauthenticated_client_gets_no_key(self, backend, start):
        gateway = start({}, {}, keys=None)
        assert gateway.post(*backend.call("openai"), {"authorization": "Bearer own"}).status == 401
        assert backend.seen[0].headers["authorization"] is None
