import http.client
import json
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from sandbox_gateway.sandbox.shared_budget import WorkersLedger
from sandbox_policy.sealed import Budget
from support.backends import INPUT, JSON, MODELS, OUTPUT, TOKENS, WORDS
from support.gateway import until

every_api = pytest.mark.parametrize("api", MODELS)
# About as many tokens as the stand-in reports for every input.
PROMPT = {"user": "word " * (INPUT * 4 // 5 - 12)}


def open_stream(gateway, url, document):
    """The connection and its reply, read as far as the first word."""
    parts, context = urlsplit(url), ssl.create_default_context(cafile=gateway.ca_file)
    client = http.client.HTTPSConnection("127.0.0.1", gateway.port, timeout=60, context=context)
    client.set_tunnel(parts.hostname, parts.port)
    client.request("POST", url.partition(parts.netloc)[2], json.dumps(document), JSON)
    reply = client.getresponse()
    assert reply.status == 200
    assert any(WORDS[0].encode() in line for line in reply)
    return client, reply


@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_a_spent_token_budget_refuses_in_the_apis_shape(api, stream, backend, pinned):
    gateway = pinned(api, budget={"tokens": 3 * TOKENS})
    replies = [gateway.post(*backend.call(api, PROMPT, stream=stream)) for _ in range(4)]
    assert [reply.status for reply in replies] == [200, 200, 200, 403]
    assert gateway.charges(3) == [TOKENS] * 3
    assert replies[3].headers["x-should-retry"] == "false"
    assert "budget of 300 tokens is spent" in json.loads(replies[3].body)["error"]["message"]
    assert len(backend.seen) == 3


@every_api
def test_the_first_event_arrives_at_once_and_usage_is_still_counted(api, backend, pinned):
    gateway = pinned(api, budget={"tokens": 10_000})
    backend.may_finish.clear()
    client, reply = open_stream(gateway, *backend.call(api, stream=True))
    backend.may_finish.set()
    assert WORDS[-1].encode() in reply.read()
    client.close()
    assert gateway.charges(1) == [TOKENS]


def test_a_chat_stream_cannot_opt_out_of_usage(backend, pinned):
    gateway, quiet = pinned("openai"), {"stream_options": {"include_usage": False}}
    gateway.post(*backend.call("openai", quiet, stream=True))
    assert json.loads(backend.seen[0].body)["stream_options"] == {"include_usage": True}
    assert gateway.charges(1) == [TOKENS]


@every_api
def test_a_dropped_stream_is_charged_its_whole_reply(api, backend, pinned):
    # A chat reports its input only at the end, so it is charged a token a byte.
    size = len(json.dumps(backend.call(api, PROMPT, stream=True)[1]))
    each = size + OUTPUT if api == "openai" else TOKENS
    gateway = pinned(api, budget={"tokens": 2 * each + 50})
    backend.may_finish.clear()
    for count in (1, 2):
        client, reply = open_stream(gateway, *backend.call(api, PROMPT, stream=True))
        reply.close()
        client.close()
        assert gateway.charges(count)[-1] >= each
    assert gateway.post(*backend.call(api, PROMPT)).status == 403
    assert all(event["estimated"] for event in gateway.events if "tokens" in event)


@pytest.mark.parametrize("budget", [{"tokens": 10 * TOKENS}, {"requests": 10}], ids=str)
def test_concurrent_calls_get_the_whole_budget_and_no_more(budget, backend, pinned):
    gateway = pinned("anthropic", budget=budget)
    backend.may_answer.clear()
    with ThreadPoolExecutor(30) as pool:
        calls = [pool.submit(gateway.post, *backend.call("anthropic", PROMPT)) for _ in range(30)]
        until(lambda: len(backend.seen) >= 2)
        backend.may_answer.set()
    assert sorted(call.result().status for call in calls) == [200] * 10 + [403] * 20
    assert len(backend.seen) == 10


def test_the_last_call_may_only_write_what_is_left(backend, pinned):
    gateway = pinned("anthropic", budget={"tokens": 500})
    assert gateway.post(*backend.call("anthropic", {"max_tokens": 64_000})).status == 200
    assert 400 < json.loads(backend.seen[0].body)["max_tokens"] < 500


def test_a_call_that_fails_or_is_never_sent_costs_no_tokens(backend, pinned):
    gateway = pinned("anthropic", budget={"tokens": TOKENS + OUTPUT, "requests": 4})
    backend.routes["/v1/messages"] = lambda seen: (529, JSON, b"{}")
    call = backend.call("anthropic", PROMPT)
    assert [gateway.post(*call).status for _ in range(3)] == [529] * 3
    assert gateway.post(*backend.call("anthropic", model="other")).status == 403
    backend.routes.clear()
    assert gateway.post(*call).status == 200

    unreachable = pinned("anthropic", budget={"requests": 1})
    backend.close()
    assert [unreachable.post(*call).status for _ in range(2)] == [502, 502]


def test_a_reply_without_usage_is_charged_an_estimate(backend, pinned):
    backend.handler = lambda seen: (200, JSON, json.dumps({"text": "word " * 16}).encode())
    gateway = pinned("openai")
    gateway.post(*backend.call("openai", PROMPT))
    assert INPUT < gateway.charges(1)[0] < 2 * TOKENS


async def test_workers_share_one_budget_and_do_not_wait_for_a_dead_one():
    ledger, budget = WorkersLedger(), Budget(tokens=100)
    taken, leave = os.pipe(), os.pipe()
    if not (worker := os.fork()):
        try:
            os.close(leave[1])
            ledger.take(budget, 10, 70).send(None)
        finally:
            os.write(taken[1], b"!")
            os.read(leave[0], 1)
            os._exit(0)
    try:
        os.read(taken[0], 1)
        assert (await ledger.take(budget, 10, 70)).verdict == "wait"
    finally:
        os.write(leave[1], b"!")
        os.waitpid(worker, 0)
        for fd in (*taken, *leave):
            os.close(fd)
    assert (await ledger.take(budget, 10, 70))[:2] == ("granted", 30)


@pytest.mark.parametrize(
    "options",
    [{"streamOptions": {"include_usage": True}}, {"stream_options": {"IncludeUsage": True}}],
    ids=["outer", "inner"],
)
def test_a_spelling_that_the_server_ignores_does_not_ask_for_usage(options, backend, pinned):
    gateway = pinned("openai")
    gateway.post(*backend.call("openai", options, stream=True))
    assert gateway.charges(1) == [TOKENS]


@pytest.mark.parametrize(
    "part, is_image",
    [
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,BLOB"}}, True),
        ({"type": "image", "source": {"media_type": "image/png", "data": "BLOB"}}, True),
        ({"type": "text", "text": "data:image/png;base64,BLOB"}, False),
        ({"type": "document", "source": {"media_type": "text/plain", "data": "BLOB"}}, False),
        ({"arguments": {"media_type": "image/png", "data": "BLOB"}}, False),
        ({"text": "BLOB", "media_type": "image/png", "data": "data:image/png;base64,BLOB"}, False),
    ],
    ids=range(6),
)
def test_a_dropped_call_cannot_pass_its_text_off_as_an_image(part, is_image, backend, pinned):
    gateway, part = pinned("openai"), json.loads(json.dumps(part).replace("BLOB", "A" * 400_000))
    backend.may_finish.clear()
    call = backend.call("openai", {"messages": [{"content": [part]}]}, stream=True)
    for end in reversed(open_stream(gateway, *call)):
        end.close()
    assert (gateway.charges(1)[0] < 100_000) == is_image


@pytest.mark.parametrize("asked", [False, True])
def test_a_chat_stream_has_a_chunk_of_usage_only_if_it_asked(asked, backend, pinned):
    gateway, options = pinned("openai"), {"stream_options": {"include_usage": asked}}
    reply = gateway.post(*backend.call("openai", options, stream=True))
    *chunks, done, rest = reply.body.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    is_empty = [not json.loads(chunk[5:])["choices"] for chunk in chunks]
    assert is_empty == [False] * (len(WORDS) + 1) + [True] * asked
    assert gateway.charges(1) == [TOKENS]


@pytest.mark.parametrize("at_once", [1, 5])
def test_stored_history_is_charged_before_the_call(at_once, backend, pinned):
    call = backend.call("openai", {"input": "go", "previous_response_id": "long"}, stream=True)
    small = pinned("openai", allow=["stored-data"], budget={"tokens": 50_000})
    with ThreadPoolExecutor(at_once) as pool:
        replies = list(pool.map(lambda _: small.post(*call), range(20)))
    assert {reply.status for reply in replies} == {403} and not backend.seen
    assert b"size cannot be known (previous_response_id" in replies[0].body

    large = pinned("openai", allow=["stored-data"])
    backend.may_finish.clear()
    for end in reversed(open_stream(large, *call)):
        end.close()
    assert large.charges(1)[0] > 900_000


def test_a_sandboxs_own_history_is_charged_at_its_size(backend, pinned):
    gateway, fields = pinned("openai", budget={"tokens": 1000}), {"max_output_tokens": OUTPUT}
    first = json.loads(gateway.post(*backend.call("openai", {"input": "hi", **fields})).body)
    fields |= {"input": "more", "previous_response_id": first["id"]}
    url, document = backend.call("openai", fields, stream=True)
    backend.may_finish.clear()
    for end in reversed(open_stream(gateway, url, document)):
        end.close()
    assert gateway.charges(2)[1] == TOKENS + len(json.dumps(document)) + OUTPUT


def test_a_call_that_only_fills_the_cache_keeps_its_limit(backend, pinned):
    gateway = pinned("anthropic", budget={"tokens": 50_000})
    for limit in (0, 64_000):
        gateway.post(*backend.call("anthropic", {"max_tokens": limit}))
    kept, lowered = (json.loads(seen.body)["max_tokens"] for seen in backend.seen)
    assert kept == 0 and lowered < 50_000
    gateway.charges(2)
    altered = [event.get("altered") for event in gateway.events]
    assert altered == [None, [f"lowered the limit on the reply to {lowered}"]]


_START = {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}
_RUNNING = {"choices": [{"delta": {}}], "usage": {"prompt_tokens": 10, "completion_tokens": 1}}
_SO_FAR = {"usageMetadata": {"promptTokenCount": 10, "totalTokenCount": 11}}


@pytest.mark.parametrize("last", [{"type": "error", "error": {"message": "no"}}, {}], ids=len)
@pytest.mark.parametrize(
    "api, first", [("anthropic", _START), ("openai", _RUNNING), ("openai", {}), ("gemini", _SO_FAR)]
)
def test_a_stream_that_fails_or_stops_short_is_charged_as_broken(api, first, last, backend, pinned):
    events = first, {"text": "word " * 20_000}, last
    reply = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    backend.handler = lambda seen: (200, {"content-type": "text/event-stream"}, reply)
    gateway = pinned(api)
    limits = {"max_tokens": 30_000, "generationConfig": {"maxOutputTokens": 30_000}}
    assert gateway.post(*backend.call(api, limits, stream=True)).body == reply
    assert gateway.charges(1)[0] >= 30_010 and gateway.events[-1]["estimated"]
