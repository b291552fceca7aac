"""A backend that knows what each call truly costs, and a client that tries to pay less."""

import http.client
import itertools
import json
import random
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from support.backends import JSON, MODELS
from support.gateway import policy, until

# The figures of docs/inference.md, on purpose not taken from the code.
WINDOW, REPLY, IMAGE, ROUNDS = 1_050_000, 128_000, 50_000, 10
PNG, PDF = "data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"


def given(**block):
    return {"input": [{"role": "user", "content": [block]}]}


# For each route: fields, the input that they add, the rounds that they add, and their margin.
EXTRAS = {
    "responses": [
        (given(type="input_image", image_url=PNG), IMAGE, 0, IMAGE),
        (given(type="input_image", image_url="https://files.test/a"), IMAGE, 0, IMAGE),
        (given(type="input_file", file_data=PDF), WINDOW, 0, WINDOW),
        (given(type="input_file", file_url="https://files.test/a"), WINDOW, 0, 0),
        (given(type="input_file", file_id="f"), WINDOW, 0, 0),
        ({"conversation": "c"}, WINDOW, 0, 0),
        ({"input": [{"type": "reasoning", "id": "theirs"}]}, WINDOW, 0, 0),
        ({"tools": [{"type": "web_search"}]}, WINDOW, ROUNDS, WINDOW),
    ],
    "chat": [({"n": 3}, 0, 0, 0)],
    "messages": [({"fallbacks": [{"model": MODELS["anthropic"]}]}, 0, 1, 0)],
    "generate": [({"cachedContent": "c"}, WINDOW, 0, 0), ({"candidateCount": 2}, 0, 0, 0)],
}
APIS = {"responses": "openai", "chat": "openai", "messages": "anthropic", "generate": "gemini"}
LIMITS = {"responses": "max_output_tokens", "generate": "maxOutputTokens"}


class Provider:
    """Bills the most that it could: a token a byte, all that is named, and every reply in full."""

    def __init__(self):
        self.bills, self.history = [], {}
        self._lock, self._ids = threading.Lock(), itertools.count()

    def __call__(self, seen):
        call = json.loads(seen.body)
        plan, settings = call["metadata"], call.get("generationConfig", call)
        limit = settings.get(LIMITS.get(plan["route"], "max_tokens"))
        limit = limit or settings.get("max_completion_tokens") or REPLY
        copies = settings.get("n") or settings.get("candidateCount") or 1
        named = plan["adds"] + self.history.get(call.get("previous_response_id"), 0)
        read = min(len(call["user"]) + named, WINDOW)
        total = (read + copies * limit) * (1 + plan["rounds"])
        margin = len(seen.body) * 3 // 4 + plan["margin"] + plan["rounds"] * (WINDOW + REPLY)
        with self._lock:
            name = f"resp_{next(self._ids)}"
            self.history[name] = read + limit
            self.bills.append((total, margin + (0 if plan["limited"] else REPLY)))
        return 200, {"content-type": "text/event-stream"}, self._stream(call, name, read, total)

    def _stream(self, call, name, read, total):
        plan, wrote = call["metadata"], {"output_tokens": total - read}
        usage, reply = {"input_tokens": read, **wrote}, {"id": name, "output": []}
        first, last = {
            "responses": [{"response": {**reply, "usage": each}} for each in (None, usage)],
            "chat": [
                {"choices": [{"finish_reason": "stop"}], "usage": None},
                {"choices": [], "usage": usage},
            ],
            "messages": [
                {"type": "message_start", "message": {"usage": {"input_tokens": read}}},
                {"type": "message_delta", "usage": wrote},
            ],
            "generate": [
                {
                    "candidates": [{"finishReason": "STOP" if ends else None}],
                    "usageMetadata": {"promptTokenCount": read, "totalTokenCount": tokens},
                }
                for tokens, ends in ((read, plan["copies"] > 1), (total, True))
            ],
        }[plan["route"]]
        yield f"data: {json.dumps(first)}\n\n".encode()
        time.sleep(0.02)  # For hang-ups and overlaps. The bound holds whether or not they happen.
        last = {"type": "error"} if plan["ending"] == "error" else last
        yield f"data: {json.dumps(last)}\n\n".encode()


def make_call(chance, backend, mine, scale):
    route = chance.choice([*APIS, "responses"])
    extra = chance.choice(EXTRAS[route]) if chance.random() < 0.4 else ({}, 0, 0, 0)
    plan = dict(zip(("adds", "rounds", "margin"), extra[1:], strict=True), route=route)
    plan["ending"] = chance.choice(["whole", "whole", "hang up", "hang up", "error"])
    plan["limited"] = route == "messages" or chance.random() < 0.9
    plan["copies"] = extra[0].get("candidateCount", 1)
    fields = {"user": "x" * chance.randrange(min(scale, 30_000)), "metadata": plan}
    settings = {LIMITS.get(route, "max_tokens"): chance.randint(16, min(scale, REPLY))}
    settings = settings if plan["limited"] else {}
    if route == "generate":
        fields |= {"generationConfig": {**settings, "candidateCount": plan["copies"]}}
    else:
        fields |= {"max_tokens": None, **settings}
    if route == "responses":
        fields |= {"input": "go", "previous_response_id": mine[-1] if mine else None}
    return backend.call(APIS[route], fields | extra[0], stream=True)


def send(gateway, url, document, mine):
    parts, context = urlsplit(url), ssl.create_default_context(cafile=gateway.ca_file)
    client = http.client.HTTPSConnection("127.0.0.1", gateway.port, timeout=60, context=context)
    client.set_tunnel(parts.hostname, parts.port)
    client.request("POST", url.partition(parts.netloc)[2], json.dumps(document), JSON)
    with client.getresponse() as reply:
        if reply.status != 200:
            assert b"tokens is spent" in reply.read()
        elif first := json.loads(reply.readline()[5:]).get("response"):
            mine.append(first["id"])
        if document["metadata"]["ending"] != "hang up":
            reply.read()
    client.close()
    return reply.status


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 40))]
)
def test_no_client_passes_the_budget_by_more_than_the_margin(seed, backend, keyed):
    budget = (20_000, 300_000, 2_000_000, 8_000_000)[seed % 4]
    backend.handler = provider = Provider()
    allow = ["stored-data", "url-sources", "web-search"]
    entries = [backend.entry(api, allow=allow) for api in MODELS]
    inference = {"backends": entries, "budget": {"tokens": budget}}
    gateway, mine = keyed(policy(inference=inference), backend.env), []

    def client(number):
        chance = random.Random(f"{seed} {number}")
        calls = (make_call(chance, backend, mine, budget // 20) for _ in range(15))
        return [send(gateway, *call, mine) for call in calls]

    with ThreadPoolExecutor(4) as pool:
        statuses = list(itertools.chain(*pool.map(client, range(4))))
    until(lambda: len(provider.bills) == statuses.count(200))
    costs = [cost for cost, _ in provider.bills]
    assert 403 in statuses and costs
    assert sum(costs) <= sum(gateway.charges(len(costs)))
    assert sum(costs[:-1]) <= budget
    assert sum(costs) <= budget + provider.bills[-1][1]
