import json

import pytest

from sandbox_gateway.inspect.cost import LONGEST_REPLY, Cost
from sandbox_gateway.inspect.usage import Meter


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
    assert Cost(endpoint, b"", document).output == output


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
    cost = Cost(endpoint, b" " * 400, document)
    assert cost.fit(400)
    cost.write(document)
    assert document == fitted
