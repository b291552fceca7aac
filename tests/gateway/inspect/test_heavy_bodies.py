"""Bodies that cost the gateway far more than they cost their sender."""

import asyncio
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_gateway.inspect import document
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
            pool.submit(gateway.post, url, {"slow": " " * 100_000})
        try:
            until(lambda: threads)
            assert threads != {gateway._thread.ident}
            assert gateway.request("GET", url).status == 403
        finally:
            release.set()
    assert len(threads) == 1
