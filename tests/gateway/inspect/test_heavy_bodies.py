"""Bodies that cost the gateway far more than they cost their sender."""

import asyncio
import gzip
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import document, graphql, off_loop
from sandbox_gateway.inspect.scrub import Scrubber
from sandbox_policy.rules import parse_rule
from support.gateway import PATIENCE, policy, until


def test_a_body_of_countless_values_is_refused_and_a_long_text_is_not(backend, pinned):
    gateway = pinned("openai")
    refused = gateway.post(*backend.call("openai", {"metadata": [[]] * 600_000}))
    assert refused.status == 413 and b"values" in refused.body
    assert gateway.post(*backend.call("openai", {"user": '[],"\\' * 600_000})).status == 200


@pytest.mark.parametrize("fields", ['"metadata":%s', '"tools":[{"model":%s}]'])
def test_no_depth_of_nesting_breaks_the_gateway(fields, backend, pinned):
    gateway, (url, _) = pinned("openai"), backend.call("openai")
    backend.handler = lambda seen: (200, {}, b"{}")
    for depth in range(960, 1001):
        body = '{"model":"gpt-test","stream":true,%s}' % (fields % ("[" * depth + "]" * depth))
        assert gateway.post(url, body.encode()).status in (200, 403)


def test_inflated_bodies_count_towards_the_sandboxs_memory(backend, keyed):
    asked, release = [], threading.Event()

    async def ask(request, decision, body):
        asked.append(len(body))
        while not release.is_set():
            await asyncio.sleep(0.02)

    rules = [f"POST {backend.url('/mcp')} tools=ok -> ask"]
    gateway = keyed(policy(rules, network={"limits": {"body": "1MiB"}}), backend.env, ask=ask)
    body = gzip.compress(json.dumps({"method": "ping", "pad": " " * 1_000_000}).encode())
    with ThreadPoolExecutor(8) as pool:
        arguments = backend.url("/mcp"), body, {"content-encoding": "gzip"}
        calls = [pool.submit(gateway.post, *arguments) for _ in range(8)]
        try:
            until(lambda: len(asked) + sum(call.done() for call in calls) == 8)
        finally:
            release.set()
    assert 0 < len(asked) <= 4


@pytest.mark.parametrize("option", ["tools=ok", "graphql=query"])
def test_a_sandboxs_large_bodies_are_read_on_one_thread_of_its_own(
    option, backend, keyed, monkeypatch
):
    threads, release, unique = set(), threading.Event(), document._unique

    def slowly(pairs):
        if "slow" in dict(pairs):
            threads.add(threading.get_ident())
            release.wait(PATIENCE)
        return unique(pairs)

    monkeypatch.setattr(document, "_unique", slowly)
    url = backend.url("/rpc")
    gateway = keyed(policy([f"POST {url} {option} -> allow"]), backend.env)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            pool.submit(gateway.post, url, {"slow": " " * 40_000})
        try:
            until(lambda: threads)
            assert threads != {gateway._thread.ident}
            assert gateway.request("GET", url).status == 403
        finally:
            release.set()
    assert len(threads) == 1


@pytest.mark.parametrize(
    "keys, reason",
    [
        (["\ufdfa" * 10_000_000], b"not ASCII"),
        (["\ufdfa" * 60 + str(n) for n in range(20_000)], b"not ASCII"),
        (["\u0301\u0316" * 200], b"a key of over 256"),
    ],
    ids=["one", "many", "marks"],
)
def test_keys_that_are_slow_to_fold_are_refused(keys, reason, backend, pinned):
    gateway, (url, call) = pinned("openai"), backend.call("openai")
    body = json.dumps(call | dict.fromkeys(keys, 1), ensure_ascii=False).encode()
    reply = gateway.post(url, body)
    assert reply.status == 413 and reason in reply.body
    assert gateway.post(url, call | {"metadata": {keys[0][:1000]: 1}}).status == 200


def test_a_large_call_is_checked_and_rewritten_like_a_small_one(backend, pinned):
    gateway, text = pinned("openai"), {"user": "word " * 300_000}
    reply = gateway.post(*backend.call("openai", text, model="other"))
    assert reply.status == 403 and until(lambda: gateway.events)[0]["model"] == "other"
    assert gateway.post(*backend.call("openai", text, stream=True)).status == 200
    assert json.loads(backend.seen[0].body)["stream_options"] == {"include_usage": True}


async def test_work_on_a_large_body_is_in_a_process_that_ends_with_the_client(monkeypatch):
    children, start = [], subprocess.Popen

    def watched(*argv, **options):
        children.append(start(*argv, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", watched)
    assert await off_loop.by_size(1 << 20, os.getpid) == os.getpid()
    assert await off_loop.by_size(2 << 20, os.getpid) == children.pop().pid
    work = asyncio.create_task(off_loop.by_size(2 << 20, time.sleep, PATIENCE))
    await asyncio.to_thread(until, lambda: children)
    work.cancel()
    assert await asyncio.to_thread(children[0].wait) == -9


async def test_a_body_whose_reader_dies_is_refused():
    with pytest.raises(Refusal, match="failed"):
        await off_loop.by_size(2 << 20, os._exit, 0)


@pytest.mark.parametrize(
    "text, limit",
    [("{" + " a" * 20_000 + "}", "50000 tokens"), ("{ a }" + " " * 400_000, "characters")],
    ids=["tokens", "length"],
)
def test_a_graphql_batch_has_one_limit(text, limit):
    rule = parse_rule("POST a.test/ graphql=query -> allow")
    graphql._check_calls(rule, [{"query": text}] * 2)
    with pytest.raises(Refusal, match=limit):
        graphql._check_calls(rule, [{"query": text}] * 3)


def test_a_fragment_is_read_once_for_all_operations(monkeypatch):
    matched = []
    monkeypatch.setattr(graphql, "fnmatchcase", lambda name, glob: matched.append(name) or True)
    text = "mutation { ...F } " * 50 + "fragment F on M { a }"
    graphql._check_calls(parse_rule("POST a.test/ graphql=a -> allow"), [{"query": text}])
    assert matched == ["a"]


@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_a_reply_is_scrubbed_in_small_pieces(coding, backend, pinned, monkeypatch):
    sizes, feed = [], Scrubber.feed
    monkeypatch.setattr(Scrubber, "feed", lambda s, data: sizes.append(len(data)) or feed(s, data))
    text = b" " * (8 << 20) + b"end"
    body = gzip.compress(text) if coding == "gzip" else text
    backend.handler = lambda seen: (200, {"content-encoding": coding}, body)
    assert pinned("openai").post(*backend.call("openai")).body == text
    assert max(sizes) < 256 << 10
