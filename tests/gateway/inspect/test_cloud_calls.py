"""Bedrock, Vertex and Azure have the plain APIs' pinning, features and budgets."""

import base64
import json
from urllib.parse import quote

import pytest

from sandbox_gateway.inspect.clouds import converse
from sandbox_gateway.inspect.clouds.meter import BedrockMeter
from sandbox_gateway.inspect.cost import Cost, bulk_of
from sandbox_gateway.inspect.features import Findings
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from support.backends import TOKENS, in_place_of_providers
from support.clouds import (
    AZURE,
    BEDROCK,
    CLAUDE,
    EVENT_STREAM,
    NOVA,
    PLACE,
    VERTEX,
    Clouds,
    backend,
    frame,
)
from support.gateway import policy

ARN = "arn:aws:bedrock:eu-west-1:1:application-inference-profile/anthropic.claude-x"
MODEL = f"https://{BEDROCK}/model"
PUBLISHERS = f"https://{VERTEX}{PLACE}/publishers"
CONVERSE = f"{MODEL}/{quote(NOVA)}/converse"
SEARCH = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
GROUNDING = {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}
STREAM = {"stream": True}

# A URL with {} for the model, an approved one, the body, and a use of a feature in it.
CALLS = [
    (f"{MODEL}/{{}}/invoke", CLAUDE, {}, SEARCH),
    (f"{MODEL}/{{}}/invoke-with-response-stream", quote(CLAUDE), {}, SEARCH),
    (f"{MODEL}/{{}}/converse", NOVA, {}, GROUNDING),
    (f"{MODEL}/{{}}/converse-stream", CLAUDE, {}, {"additionalModelRequestFields": SEARCH}),
    (f"{PUBLISHERS}/anthropic/models/{{}}:rawPredict", "claude-test@1", {}, SEARCH),
    (f"{PUBLISHERS}/anthropic/models/{{}}:streamRawPredict", "claude-test", STREAM, SEARCH),
    (
        f"{PUBLISHERS.replace('/v1/', '/v1beta1/')}/google/models/{{}}:streamGenerateContent",
        "gemini-test",
        {},
        {"tools": [{"enterpriseWebSearch": {}}]},
    ),
    (
        f"https://{AZURE}/openai/deployments/{{}}/chat/completions?api-version=1",
        "my-gpt",
        {"model": "ignored", **STREAM},
        {"data_sources": [{"type": "azure_search"}]},
    ),
    (f"https://{AZURE}/openai/v1/responses", "my-gpt", None, SEARCH),
    (f"https://{AZURE}/anthropic/v1/messages", "claude-test", None, SEARCH),
]


@pytest.fixture
def clouds(tmp_path):
    with Clouds(tmp_path) as server, in_place_of_providers(server) as env:
        server.env = env
        yield server


@pytest.fixture
def start(clouds, keyed):
    def text(budget=None, **changes):
        entries = [backend(api, True, **changes) for api in ("bedrock", "vertex", "azure")]
        return policy(inference={"backends": entries, "budget": budget or {}})

    def start(ceiling=None, **changes):
        return keyed(text(**changes), clouds.env, ceiling=ceiling and text(**ceiling))

    return start


def test_each_route_is_pinned_checked_and_counted(clouds, start):
    strict, loose = start(), start(allow=["web-search", "other-tools"])
    for url, model, body, feature in CALLS:

        def post(session, name, more, url=url, body=body):
            return session.post(
                url.format(name), ({"model": name} if body is None else body) | more
            )

        assert post(strict, model, {}).status == post(loose, model, feature).status == 200, url
        clouds.seen.clear()
        assert b"`models`" in post(strict, "anthropic.other", {}).body, url
        assert b"`allow`" in post(strict, model, feature).body, url
        assert clouds.seen == []
    assert strict.charges(len(CALLS)) == [TOKENS] * len(CALLS)
    assert not any(event.get("estimated") for event in strict.events)


def test_what_is_no_route_or_cannot_be_checked_stays_closed(clouds, start):
    session, counted = start(), base64.b64encode(json.dumps(SEARCH).encode()).decode()
    s3 = {"image": {"source": {"s3Location": {"uri": "s3://b/k"}}}}
    for url, body, said in [
        (f"https://{BEDROCK}/async-invoke", {}, "not an inference route"),
        (f"{MODEL}/{CLAUDE}/invoke-with-bidirectional-stream", {}, "not an inference route"),
        (f"{MODEL}/{CLAUDE}%2F..%2Fother/invoke", {}, "refused"),
        (f"{MODEL}/{CLAUDE}/invoke", {"model": "other"}, "`models`"),
        (f"{MODEL}/{NOVA}/invoke", {}, "through Converse"),
        (f"{MODEL}/{quote(ARN, '')}/converse", {}, "list it in full"),
        (
            f"{MODEL}/{CLAUDE}/count-tokens",
            {"input": {"invokeModel": {"body": counted}}},
            "`allow`",
        ),
        (f"{MODEL}/{CLAUDE}/count-tokens", {"input": {"converse": GROUNDING}}, "`allow`"),
        (f"{MODEL}/{CLAUDE}/count-tokens", {"input": {"invokeModel": {"body": "!"}}}, "one call"),
        (CONVERSE, {"messages": [{"content": [s3]}]}, "url-sources"),
        (CONVERSE, {"projectIdentifier": "p"}, "another account"),
        (CONVERSE, {"InferenceConfig": {"maxTokens": 1}}, "must be spelled"),
        (CONVERSE, {"inferenceConfig": []}, "takes an object"),
        (CONVERSE, {"additionalModelRequestFields": {"a": {"max_new_tokens": 9}}}, "outgrow"),
        (f"{PUBLISHERS.replace('p-1', 'p-2')}/anthropic/models/claude-x:rawPredict", {}, "route"),
        (f"{PUBLISHERS}/anthropic/models/count-tokens:rawPredict", {"model": "x"}, "`models`"),
    ]:
        reply = session.post(url, body)
        assert reply.status == 403 and said in json.loads(reply.body)["message"], url
    assert clouds.seen == []
    own = {"toolUse": {"input": {"url": "https://example.com", "model": "mine"}}}
    assert session.post(CONVERSE, {"messages": [{"content": [own]}]}).status == 200


def test_an_arn_passes_if_both_policies_list_it(start):
    url, body = f"{MODEL}/{quote(ARN, '')}/invoke", {"anthropic_version": "bedrock-2023-05-31"}
    session = start(models=[ARN])
    assert session.post(url, body).status == 200
    assert b"only for Claude" in session.post(url, {}).body
    assert b"in full" in start({"models": ["*"]}, models=[ARN]).post(url, body).body


def test_a_limit_is_lowered_where_each_api_reads_it(clouds, start):
    session = start(budget={"tokens": 1000})
    session.post(CONVERSE, {"inferenceConfig": {"maxTokens": 5000, "topP": 1}})
    session.post(f"{MODEL}/{CLAUDE}/invoke", {"max_tokens": 5000})
    first, second = (json.loads(seen.body) for seen in clouds.seen)
    assert first == {"inferenceConfig": {"maxTokens": 988, "topP": 1}}
    assert second == {"max_tokens": 895}


def test_a_stream_that_fails_or_is_malformed_is_charged_its_most(clouds, start):
    session = start()
    for last in (frame("throttlingException", {"message": "no"}, "exception"), b"\0" * 16):
        frames = [frame("messageStart", {}), last]
        clouds.handler = lambda seen, frames=frames: (200, EVENT_STREAM, frames)
        try:
            session.post(f"{CONVERSE}-stream", {"inferenceConfig": {"maxTokens": 5000}})
        except Exception:
            assert last == b"\0" * 16
    assert session.charges(2) == [5040, 5040]


def test_frames_may_be_cut_anywhere():
    usage = {"inputTokens": 1, "outputTokens": 2, "cacheReadInputTokens": 4}
    data = frame("messageStart", {}) + frame("metadata", {"usage": usage})
    for cut in range(len(data)):
        meter = BedrockMeter(1 << 20)
        assert meter.feed(data[:cut]) + meter.feed(data[cut:]) + meter.end() == data
        assert (meter.tokens, meter.output, meter.cached, meter.final) == (7, 2, 4, True)


@pytest.mark.parametrize(
    "entry, said",
    [
        (backend("bedrock", url=None), "has no one URL"),
        (backend("vertex", url=f"https://{VERTEX}/v1"), "pins no project"),
        (backend("azure", url=f"https://{AZURE}/openai/v1"), "the resource's"),
        (backend("azure", key={"cloud": "aws"}), "cloud: azure"),
    ],
)
def test_a_mistake_in_a_backend_is_named(entry, said):
    with pytest.raises(PolicyError, match=said):
        parse_policy(policy(inference={"backends": [entry]}))


def block(kind, **source):
    return {"messages": [{"content": [{kind: {"source": source}}]}]}


# When a new botocore fails the next test, class its field as test_sdk_types.py says.
COSTLY = {
    "maxTokens": {"inferenceConfig": {"maxTokens": 500_000}},
    "additionalModelRequestFields": {"additionalModelRequestFields": {"mcp_servers": [{}]}},
    "promptVariables": {"promptVariables": {"a": {"text": "b"}}},
    "systemTool": GROUNDING,
    "bytes": block("document", bytes="eA=="),
    **dict.fromkeys(("s3Location", "uri"), block("video", s3Location={"uri": "s3://b/k"})),
}
REFUSED_OR_PINNED = "modelId projectIdentifier"
FREE = """additionalModelResponseFieldPaths any audio auto bucketOwner cachePoint citations
    citationsContent content context description document documentChar documentChunk documentIndex
    documentPage domain effort enabled end error format guardContent guardrailConfig
    guardrailIdentifier guardrailVersion image inferenceConfig input inputSchema json jsonSchema
    latency location message messages name outputConfig performanceConfig qualifiers
    reasoningContent reasoningText redactedContent requestMetadata role schema searchResult
    searchResultIndex searchResultLocation serverName serviceTier signature source sourceContent
    start status stopSequences streamProcessingMode strict structure system temperature text
    textFormat title tool toolAddition toolChoice toolConfig toolRemoval toolResult toolSpec toolUse
    toolUseId tools topP trace ttl type url video web"""


def test_every_field_of_converse_is_classed():
    from botocore.session import Session

    service = Session().get_service_model("bedrock-runtime")
    pending = [service.operation_model(name).input_shape for name in ("Converse", "ConverseStream")]
    names, seen = set(), set()
    while pending:
        if (shape := pending.pop()).name not in seen:
            seen.add(shape.name)
            members = getattr(shape, "members", {})
            names.update(members)
            pending += members.values()
            pending += [
                getattr(shape, part) for part in ("member", "value") if hasattr(shape, part)
            ]
    assert len(names) > 80 and names - {*COSTLY, *f"{REFUSED_OR_PINNED} {FREE}".split()} == set()

    def most(document):
        restated = converse.as_messages(document)
        return Cost(
            "messages", bulk_of(b"1234"), restated, Findings("anthropic", restated).load
        ).most

    for name, document in COSTLY.items():
        assert most(document) > most({}) + 100_000, name
    assert most(block("image", bytes="eA==")) == 128_000 + 50_000
