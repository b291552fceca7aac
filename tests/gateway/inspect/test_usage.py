import json
from contextlib import closing

import pytest

from sandbox_gateway.inspect.cost import LONGEST_REPLY, Cost, bulk_of
from sandbox_gateway.inspect.usage import Meter
from support.backends import TOKENS, StandIn
from support.gateway import policy
from support.keyed import Keyed


def sse(*events, end=b"\n"):
    return b"".join(b"data: " + json.dumps(event).encode() + end * 2 for event in events)


START = {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}}
DELTA = {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 6}}
STEPS = [{"input_tokens": 100, "output_tokens": 20}, {"input_tokens": 9, "output_tokens": 6}]
HOSTED = {"usage": {"total_tokens": 5}, "tool_usage": {"image_gen": {"total_tokens": 40}}}
RUNNING = [{"usageMetadata": {"totalTokenCount": count}} for count in (3, 8)]


@pytest.mark.parametrize(
    "api, reply, tokens",
    [
        ("anthropic", sse(START, DELTA), 15),
        ("anthropic", sse(START, DELTA, end=b"\r\n"), 15),
        ("anthropic", sse(START, {**DELTA, "usage": {"iterations": STEPS}}), 135),
        ("openai", sse({"usage": None}, {"choices": [], "usage": {"total_tokens": 7}}), 7),
        ("openai", sse({"type": "response.incomplete", "response": HOSTED}), 45),
        ("openai", b' {"usage": {"prompt_tokens": 2, "completion_tokens": 3}}', 5),
        ("openai", b'{"usage": {"total_tokens": -500}}', 0),
        (
            "openai",
            sse({"choices": [{"delta": {"content": '"usage": {"total_tokens": 1}'}}]}),
            None,
        ),
        ("openai", b'data: {"usage": [}\n\n', None),
        ("gemini", sse(*RUNNING), 8),
        ("gemini", json.dumps(RUNNING, indent=1).encode(), 8),
    ],
    ids=range(11),
)
def test_usage_is_read_wherever_the_reply_is_cut(api, reply, tokens):
    for cut in range(len(reply)):
        meter = Meter(api, 1 << 20)
        meter.feed(reply[:cut])
        meter.feed(reply[cut:])
        meter.end()
        assert meter.tokens == tokens


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("anthropic", {"input_tokens": 3, "cache_read_input_tokens": 7, "output_tokens": 5}),
        (
            "openai",
            {
                "prompt_tokens": 10,
                "prompt_tokens_details": {"cached_tokens": 7},
                "completion_tokens": 5,
            },
        ),
        (
            "openai",
            {"input_tokens": 10, "input_tokens_details": {"cached_tokens": 7}, "output_tokens": 5},
        ),
        ("gemini", {"promptTokenCount": 10, "cachedContentTokenCount": 7, "totalTokenCount": 15}),
    ],
)
def test_cached_and_output_tokens_are_told_apart(api, reply):
    meter = Meter(api, 1 << 20)
    meter.feed(json.dumps({"usageMetadata" if api == "gemini" else "usage": reply}).encode())
    meter.end()
    assert (meter.tokens, meter.cached, meter.output) == (15, 7, 5)


def test_the_log_splits_a_calls_tokens(tmp_path):
    with StandIn(tmp_path) as backend:
        text = policy(inference={"backends": [backend.entry("anthropic")]})
        with closing(Keyed(tmp_path, text, backend.env)) as gateway:
            gateway.post(*backend.call("anthropic"))
            assert gateway.charges(1) == [TOKENS]
    parts = [gateway.events[-1][f"{part}_tokens"] for part in ("input", "cached", "output")]
    assert sum(parts) == TOKENS and parts[0] and parts[2]


def test_the_first_figure_of_a_stream_is_not_final():
    meter = Meter("anthropic", 1 << 20)
    meter.feed(sse(START))
    assert (meter.tokens, meter.final) == (10, False)
    meter.feed(sse(DELTA))
    assert meter.final


@pytest.mark.parametrize(
    "endpoint, document, output",
    [
        ("messages", {"max_tokens": 50}, 50),
        ("chat", {"max_tokens": 50, "n": 4}, 200),
        ("chat", {"max_tokens": 50, "n": "4"}, 200),
        ("chat", {"max_tokens": 1, "max_completion_tokens": 90}, 90),
        ("chat", {"max_tokens": 1, "n_predict": -1}, LONGEST_REPLY),
        ("responses", {}, LONGEST_REPLY),
        ("responses", {"max_tokens": 1}, LONGEST_REPLY),
        ("generate", {"generation_config": {"maxOutputTokens": 5, "candidate_count": 2}}, 10),
        ("generate", {"maxOutputTokens": 5}, LONGEST_REPLY),
        ("embed", {}, 0),
    ],
)
def test_the_longest_reply_is_what_the_provider_would_allow(endpoint, document, output):
    assert Cost(endpoint, bulk_of(b""), document).output == output


@pytest.mark.parametrize(
    "endpoint, document, fitted",
    [
        ("messages", {"max_tokens": 5000}, {"max_tokens": 300}),
        ("chat", {"n": 3}, {"n": 3, "max_completion_tokens": 100}),
        ("responses", {}, {"max_output_tokens": 300}),
        ("generate", {}, {"generationConfig": {"maxOutputTokens": 300}}),
        ("generate", {"generation_config": None}, {"generation_config": {"maxOutputTokens": 300}}),
    ],
)
def test_the_last_call_is_cut_to_what_is_left(endpoint, document, fitted):
    cost = Cost(endpoint, bulk_of(b" " * 400), document)
    assert cost.fit(400)
    cost.write(document)
    assert document == fitted


@pytest.mark.parametrize("endpoint", ["messages", "chat"])
def test_a_limit_of_zero_is_never_raised(endpoint):
    cost = Cost(endpoint, bulk_of(b""), {"max_tokens": 0})
    assert cost.output == (0 if endpoint == "messages" else LONGEST_REPLY)
    assert not cost.fit(50_000)


@pytest.mark.parametrize("other", ["MAX_TOKENS", "n_predict"])
def test_a_limit_under_another_spelling_is_charged_and_lowered(other):
    document = {"max_completion_tokens": 1, other: 9000}
    cost = Cost("chat", bulk_of(b""), document)
    assert cost.output == 9000 and cost.fit(400)
    cost.write(document)
    assert document == {"max_completion_tokens": 1, other: 400}


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_only_the_chunk_of_usage_is_hidden_wherever_the_stream_is_cut(end):
    text = sse({"choices": [], "usage": None}, {"choices": [{"delta": {}}], "usage": None}, end=end)
    done = b"data: [DONE]"
    reply = text + sse({"choices": [], "usage": {"total_tokens": 7}}, end=end) + done
    for cut in range(len(reply)):
        meter = Meter("openai", 1 << 20, hide=True)
        assert meter.feed(reply[:cut]) + meter.feed(reply[cut:]) + meter.end() == text + done
        assert meter.tokens == 7


@pytest.mark.parametrize("limit", [30_000, 1 << 20])
def test_a_long_line_is_not_kept_back_to_hide_usage(limit):
    text = sse({"choices": [{"delta": {"content": "word " * 20_000}}], "usage": None})
    reply = text + sse({"choices": [], "usage": {"total_tokens": 7}})
    meter = Meter("openai", limit, hide=True)
    pieces = [meter.feed(reply[at : at + 999]) for at in range(0, len(reply), 999)]
    assert b"".join(pieces) + meter.end() == text and meter.tokens == 7
    assert max(map(len, pieces)) < 20_000


@pytest.mark.parametrize("bulk", [[0] * 200_000, "x" * (2 << 20)], ids=["values", "bytes"])
def test_of_a_huge_reply_only_a_usage_at_its_top_level_is_read(bulk):
    usage = {"usage": {"total_tokens": 7}}
    for rest, tokens in [({**usage, "tier": "a"}, 7), ({"metadata": usage}, None)]:
        meter = Meter("openai", 1 << 20)
        meter.feed(json.dumps({"data": bulk, **rest}).encode())
        meter.end()
        assert (meter.tokens, meter.failed) == (tokens, tokens is None)
