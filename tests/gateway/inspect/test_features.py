import json

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.cost import Stored
from sandbox_gateway.inspect.document import parse
from sandbox_gateway.inspect.features import Findings
from sandbox_policy.apis import FEATURES
from support.exits import EXITS, HONEST, URL


def features(api, document, own=None):
    return set(Findings(api, parse(json.dumps(document).encode()), own).features)


@pytest.mark.parametrize("api, feature, document", EXITS)
def test_each_exit_is_found_under_its_own_name(api, feature, document):
    assert features(api, document) == {feature}


def test_every_name_that_a_policy_may_allow_has_a_case():
    names = {
        (api, feature) for api in ("anthropic", "openai", "gemini") for feature in FEATURES[api]
    }
    assert {(api, feature) for api, feature, _ in EXITS} == names


@pytest.mark.parametrize("api, document", HONEST)
def test_the_callers_own_data_is_no_feature(api, document):
    found = Findings(api, document)
    assert (found.features, found.models) == ({}, [])


@pytest.mark.parametrize("key", ["Tools", "TOOLS", "tool\u017f", "tools\0x", "to_ols"])
def test_a_key_is_found_however_a_server_folds_it(key):
    assert features("openai", {key: [{"TYPE": "web_search"}]}) == {"web-search"}


def test_escapes_hide_nothing():
    document = parse(rb'{"t\u006fols": [{"type": "web\u005fsearch"}]}')
    assert set(Findings("openai", document).features) == {"web-search"}


@pytest.mark.parametrize(
    "text",
    [
        b'{"model": "a", "model": "b"}',
        rb'{"model": "a", "m\u006fdel": "b"}',
        b'{"model": "a", "Model": "b"}',
        b'{"input": [{"type": "a", "type": "b"}]}',
        b'{"contents": {"fileData": {}, "file_data": {}}}',
        b'{"a": NaN}',
        b'{"a": 1} {"model": "b"}',
        b'{"a": 1 /* , "model": "b" */}',
        b'\xef\xbb\xbf{"a": 1}',
        '{"a": 1}'.encode("utf-16-le"),
        b'{"a": "\xff"}',
        b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}",
        b'{"a": ' + b"[" * 100_000,
        b'{"a": ' + b"1" * 10_000 + b"}",
    ],
    ids=range(14),
)
def test_a_body_that_servers_could_read_differently_is_refused(text):
    with pytest.raises(Refusal):
        Findings("openai", parse(text))


@pytest.mark.parametrize("key", ["api_key", "api_base", "baseUrl", "extra_headers"])
def test_the_body_cannot_pick_a_key_or_an_upstream(key):
    with pytest.raises(Refusal, match="another key, account or upstream"):
        Findings("openai", {key: URL})


@pytest.mark.parametrize(
    "api, document",
    [
        ("anthropic", {"fallbacks": [{"model": "other"}]}),
        ("anthropic", {"tools": [{"type": "advisor_20260301", "model": "other"}]}),
        ("anthropic", {"requests": [{"params": {"model": "other"}}]}),
        ("openai", {"moderation": {"model": "other"}}),
        ("openai", {"tools": [{"type": "image_generation", "svg": {"model": "other"}}]}),
        ("openai", {"input": [{"type": "configuration_update", "model": "other"}]}),
        ("openai", {"models": ["other"]}),
        ("openai", {"fallbacks": ["other"]}),
        ("gemini", {"generate_content_request": {"model": "other"}}),
        ("gemini", {"requests": [{"model": "other"}]}),
    ],
)
def test_every_model_name_is_found(api, document):
    assert Findings(api, document).models == ["other"]


@pytest.mark.parametrize(
    "document",
    [
        {"previous_response_id": "mine"},
        {"input": [{"id": "mine"}]},
        {"input": [{"type": "reasoning", "id": "mine"}]},
    ],
)
def test_a_sandbox_may_refer_to_its_own_replies_only(document):
    assert features("openai", document, own={"mine": Stored(1)}) == set()
    assert features("openai", document, own={"another": Stored(1)}) == {"stored-data"}


def test_a_url_does_not_hide_in_a_name_or_type_that_is_skipped_elsewhere():
    image = {"type": "input_image", "image_url": URL}
    prompt = {"prompt": {"id": "p", "variables": {"parameters": image}}}
    assert features("openai", prompt) == {"stored-data", "url-sources"}
    source = {"type": "image", "source": {"type": "web_fetch_result", "url": URL}}
    assert features("anthropic", {"messages": [{"content": [source]}]}) == {"url-sources"}
