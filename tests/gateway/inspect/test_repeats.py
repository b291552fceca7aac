"""The quick ways through a call and its reply give what the plain ones gave, at COMMIT."""

import copy
import json
import random
import subprocess
import sys
import tracemalloc
import types
from itertools import islice
from pathlib import Path

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import document, features, pinning, repeats, scrub, usage
from sandbox_gateway.inspect.cost import Stored
from sandbox_policy import apis
from sandbox_policy.sealed import Backend
from sandbox_tools.bench.conversations import turns
from support.exits import ARGUMENTS, EXITS, HONEST, INLINE, SCHEMA, URL

COMMIT = "2aa44ec39667b2c4ca67437712e02ec7c905ed89"
FEATURES = {api: apis.FEATURES[api] for api in ("anthropic", "openai", "gemini")}
ROUTES = [
    ("anthropic", "messages", "messages"),
    ("openai", "chat", "messages"),
    ("openai", "responses", "input"),
    ("gemini", "generate", "contents"),
]
PATH, MARK = "/v1/models/good:generateContent", {"cache_control": {"type": "ephemeral"}}
SPLICES = [
    *(b'"', b"\\", b",", b"[", b"]", b"{", b"}", b" ", b"\n", b"\0", b"\xff", b"\xed\xa0\x80"),
    *(b'"type":"x",', b'"Type":"x",', rb'"t\u0079pe":"x",', rb'"\u0075rl":"http://a",'),
    *(b'"model":"bad",', b'"n":NaN,', b'"n":1e999,', b'"n":%b,' % (b"9" * 401), b'"\xc3\xa9":1,'),
    *(b'"%b":1,' % (b"k" * 257), b'"messages":[],', b'"input":[', rb'"x":"\ud800",'),
    *(b'"content":%b1%b,' % (b'{"content":' * n, b"}" * n) for n in range(57, 65)),
    b'"metadata":%b,' % (b"[" * 1200 + b"]" * 1200),
]


@pytest.fixture(scope="module")
def plain():
    """The modules as they were before any shortcut."""
    modules = {}
    for name in ("document", "cost", "features", "pinning", "usage", "scrub"):
        command = ["git", "show", f"{COMMIT}:gateway/sandbox_gateway/inspect/{name}.py"]
        shown = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
        assert shown.returncode == 0, "this test needs the history: run `git fetch --unshallow`"
        source = shown.stdout
        for earlier in modules:
            source = source.replace(f"sandbox_gateway.inspect.{earlier} ", f"plain_{earlier} ")
        modules[name] = sys.modules[f"plain_{name}"] = types.ModuleType(f"plain_{name}")
        exec(source, vars(modules[name]))
    yield types.SimpleNamespace(**modules)
    for name in modules:
        del sys.modules[f"plain_{name}"]


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(repeats, "STRETCH", 200)
    monkeypatch.setattr(repeats, "_OPENING", 24)  # So that many open alike.


def backends(api, allow=()):
    return [Backend(api, "", "", "", 0, "", models=("good", "claude-*"), allow=tuple(allow))]


def quickly(seen, route, data, own):
    """As a call does it. Returns the reading, if there is one, and the places."""
    places = seen.find(route[0][0].api, data, own)
    short = repeats.abridge(data, places)
    if read := repeats.read(*route, short, own):
        seen.keep(route[0][0].api, short.stretches + read[1])
    return read and read[0], places


def outcome(work, *values):
    try:
        return work(*values)
    except Refusal as refusal:
        return refusal.status, refusal.reason, refusal.violation, refusal.event


def facts(reading):
    if not hasattr(reading, "cost") or reading.cost is None:
        return tuple(reading)
    cost = reading.cost
    load = {name: getattr(cost.load, name) for name in cost.load.__dataclass_fields__}
    return reading._replace(cost=(vars(cost) | {"load": load}, cost.most))[:]


def item(chance, api, key):
    text = 'é→ "[{,\\\n' * chance.randrange(4) + "word " * chance.randrange(30)
    blob = "A" * chance.choice([8, 8, 8, 8191, 9000])
    image = {"type": "base64", "media_type": "image/png", "data": blob}
    if chance.random() < 0.08:
        cases = [case[-1] for case in (*EXITS, *HONEST) if case[0] == api]
        lists = [case[key] for case in cases if isinstance(case.get(key), list) and case[key]]
        return chance.choice(chance.choice([*lists, cases]))
    if api == "gemini":
        part = {"inlineData": {"mimeType": "image/png", "data": blob}}
        parts = [{"text": text}, part, {"functionCall": {"name": "f", "args": ARGUMENTS}}]
        return {"role": "user", "parts": [chance.choice(parts)]}
    if key == "input" and chance.random() < 0.3:
        return {"type": "reasoning", "id": f"rs_{chance.randrange(3)}"}
    blocks = [{"type": "text", "text": text}, {"type": "image", "source": image}]
    if api == "anthropic":
        blocks.append({"type": "tool_use", "id": "t", "name": "f", "input": ARGUMENTS})
        blocks.append({"type": "tool_result", "tool_use_id": "t", "content": blocks[:2]})
    else:
        blocks.append({"type": "image_url", "image_url": {"url": INLINE + blob}})
    return {"role": "user", "content": chance.choice([text, [chance.choice(blocks)]])}


def mutated(chance, data):
    objects = [at + 1 for at in range(len(data)) if data[at] == ord("{")]
    at = chance.choice(objects) if chance.random() < 0.7 else chance.randrange(len(data))
    return data[:at] + chance.choice(SPLICES) + data[at + (chance.random() < 0.1) :]


def compare(plain, seed):
    """One conversation. Counts the stretches not read again, the refusals and the doubts."""
    chance, seen = random.Random(seed), repeats.Seen()
    spared = refused = doubted = 0
    api, endpoint, key = chance.choice(ROUTES)
    tool = {"name": "f", "parameters" if api != "anthropic" else "input_schema": SCHEMA}
    tools = [{"functionDeclarations": [tool]} if api == "gemini" else tool] * 5
    cases = [case[-1] for case in EXITS if case[0] == api]
    more = chance.choice(cases) if chance.random() < 0.3 else {}
    tools = tools + more["tools"] + tools if isinstance(more.get("tools"), list) else tools
    style = chance.choice([{"separators": (",", ":"), "ensure_ascii": False}, {}, {"indent": 1}])
    items, own = [], {f"rs_{n}": Stored(10 + n) for n in range(3)}
    for _ in range(8):
        items += [item(chance, api, key) for _ in range(3)]
        body = more | {"model": "good", "stream": True, key: [*items[:-1], items[-1] | MARK]}
        data = json.dumps(body | {"tools": tools}, **style).encode()
        if chance.random() < 0.2:
            own[f"rs_{chance.randrange(3)}"] = chance.choice([None, Stored(99, True)])
        for sent in (data, mutated(chance, data), mutated(chance, data)):
            route = backends(api, FEATURES[api] if chance.random() < 0.8 else ()), endpoint, PATH
            wanted = outcome(plain.pinning.read, *route, sent, own)
            assert facts(outcome(pinning.read, *route, sent, own)) == facts(wanted), seed
            reading, places = quickly(seen, route, sent, own)
            if reading is None:  # The plain way decides, as it did above.
                refused += not hasattr(wanted, "cost")
                doubted += hasattr(wanted, "cost")  # A known stretch stood in a nested list.
                assert places or not hasattr(wanted, "cost"), seed
                continue
            assert facts(reading) == facts(wanted), seed
            spared += len(places)
            assert reading.cost.fit(fit := reading.cost.least + 50) == wanted.cost.fit(fit)
            written = outcome(plain.pinning.rewrite, sent, wanted.cost, wanted.hides_usage)
            short = repeats.abridge(sent, places)
            pieces = outcome(repeats.rewrite, short, reading.cost, reading.hides_usage)
            if isinstance(written, bytes):
                assert json.loads(repeats.restore(pieces, sent, places)) == json.loads(written)
            else:
                assert pieces == written, seed
    return spared, refused, doubted


@pytest.mark.parametrize("seeds", [30, pytest.param(600, marks=pytest.mark.long)])
def test_every_decision_is_the_plain_one(seeds, plain, short_stretches):
    counts = [compare(plain, seed) for seed in range(seeds)]
    spared, refused, doubted = map(sum, zip(*counts, strict=True))
    assert spared > 20 * seeds and refused > 4 * seeds and doubted < seeds / 20


def test_no_plain_key_means_anything_to_the_whole_walk(monkeypatch):
    """It fails if a new check looks at one of them, which the quick walk would pass over."""
    keys = features._PLAIN_KEYS
    assert len(set(keys.values())) == len(keys)
    values = [URL, "pro", "image", [URL], {"url": URL}, {"type": "image", "source": {"url": URL}}]
    parents = [*keys.values(), "tools", "definition", "audio", "voice", "reasoning", "inlinedata"]
    documents = [
        {"messages": [{parent: {"type": kind, key: value}}]}
        for parent in parents
        for key in keys
        for value in values
        for kind in ("tool_use", "image")
    ]

    def findings():
        found = (features.Findings(api, each) for api in FEATURES for each in documents)
        return [(each.models, each.features, each.load) for each in found]

    quick = findings()
    monkeypatch.setattr(features, "_PLAIN_KEYS", {})
    assert findings() == quick


def test_a_known_stretch_in_another_place_is_read_again(short_stretches):
    use = {"type": "tool_use", "input": {"url": URL}, "id": "t" * 200}
    message = json.dumps({"role": "user", "content": [use]})
    seen, route = repeats.Seen(), (backends("anthropic"), "messages", PATH)

    def read(template, route=route):
        return quickly(seen, route, ('{"model":"good",%s}' % (template % message)).encode(), {})

    assert read('"messages":[%s]')[0]
    assert all(read('"messages":[%s]'))
    for template in (
        '"a":' + '{"a":' * 60 + '{"messages":[%s]}' + "}" * 60,
        r'"a\"messages":[%s]',
        '"messages":[%s],"messages":[]',
        '"messages":[%s 1]',
    ):
        reading, places = read(template)
        assert places and not reading
    assert read('"tools":[%s]') == (None, [])
    assert read('"messages":[%s]', (backends("openai"), "chat", PATH)) == (None, [])


@pytest.mark.parametrize("limit, most", [("MAX_VALUES", 150), ("MAX_NON_ASCII", 500)])
def test_limits_count_what_is_not_read_again(limit, most, short_stretches, monkeypatch):
    for module in (document, repeats):
        monkeypatch.setattr(module, limit, most)
    seen, route = repeats.Seen(), (backends("anthropic"), "messages", PATH)
    passed = []
    for count in range(1, 20):
        body = {"model": "good", "messages": [{"é" * 50: [1] * 10}] * count}
        data = json.dumps(body).encode()
        passed.append(hasattr(outcome(pinning.read, *route, data, {}), "cost"))
        assert bool(quickly(seen, route, data, {})[0]) == passed[-1]
    assert passed[5] and not passed[-1]


def test_little_of_an_agents_next_turn_is_read():
    seen, route = repeats.Seen(), (backends("anthropic"), "messages", PATH)
    left = []
    for data in islice(turns(480, 1), 30):
        reading, places = quickly(seen, route, data, {})
        assert reading.cost.input > len(data)
        left.append(len(repeats.abridge(data, places).data))
    assert left[0] > 390_000 and max(left[1:]) < 3 * repeats.STRETCH


def test_what_is_remembered_is_bounded(short_stretches, monkeypatch):
    monkeypatch.setattr(repeats, "_ROOM", 64 << 10)
    seen, route = repeats.Seen(), (backends("anthropic"), "messages", PATH)
    tracemalloc.start()
    try:
        for turn in range(40):
            items = [{"text": f"{turn} {n}" + "x" * 200, "model": "good"} for n in range(30)]
            body = {"model": "good", "messages": items}
            assert quickly(seen, route, json.dumps(body).encode(), {})[0]
        before, size = tracemalloc.get_traced_memory()[0], seen.size
        del seen
        assert 0 < before - tracemalloc.get_traced_memory()[0] < size <= 64 << 10
    finally:
        tracemalloc.stop()


def test_a_changed_turn_is_refused_and_a_repeated_one_is_rewritten(backend, pinned):
    gateway = pinned("openai")
    messages = [{"role": "user", "content": f"{n} é" + "word " * 900} for n in range(20)]
    url, call = backend.call("openai", {"messages": messages}, stream=True)
    for _ in range(2):
        assert gateway.post(url, call).status == 200
        assert json.loads(backend.seen[-1].body) == call | {
            "stream_options": {"include_usage": True}
        }
    changed = copy.deepcopy(call)
    changed["messages"][2] = {"role": "user", "img_url": messages[2]["content"]}  # As long.
    reply = gateway.post(url, changed)
    assert reply.status == 403 and b"url-sources" in reply.body


def pieces_of(chance, data):
    at = 0
    while at < len(data):
        size = chance.choice([1, 7, 60, 500, 20_000, data.find(b"\n", at) + 1 - at])
        yield data[at : (at := at + max(size, 1))]


def test_a_reply_is_metered_as_it_was(plain):
    counts = {"input_tokens": 3, "output_tokens": 5, "totalTokenCount": 9}
    events = [
        *[{"choices": [{"delta": {"content": "a"}}], "usage": None}, {"delta": "b"}] * 6,
        *({"usage": counts, "choices": []}, {"usageMetadata": counts}, {"type": "error"}),
        {"usage": None, "message": {"usage": counts}},
        {"response": {"id": "r", "output": [], "usage": None}},
        {"usage": None, "status": "failed"},
        {"usage": None, "choices": [{"message": {"audio": {"id": "a"}}}]},
    ]
    lines = [b"data: " + json.dumps(event).encode() for event in events]
    lines += [b"data: [DONE]", b"", b"event: x", b": data:", b"data: " + b"x" * 40_000]
    lines += [rb'data: {"usage":null,"\u0065rror":1}', b" " * 20_000]
    for seed in range(600):
        chance = random.Random(seed)
        ends = chance.choice([b"\n", b"\n\n", b"\r\n\r\n"])
        data = ends.join(chance.choices(lines, k=8)) + chance.choice([ends, b""])
        values = chance.choice(list(FEATURES)), chance.choice([20_000, 1 << 20]), seed % 2 == 0
        old, new = plain.usage.Meter(*values), usage.Meter(*values)
        for piece in pieces_of(chance, data):
            assert (new.feed(piece), vars(new)) == (old.feed(piece), vars(old)), seed
        assert (new.end(), vars(new)) == (old.end(), vars(old)), seed


@pytest.mark.parametrize("keys", [[b"sk-made/up+key_0123456789"], [b"a b&c", b"abab-abab"]])
def test_a_reply_is_scrubbed_as_it_was(keys, plain):
    old, new = plain.scrub.Patterns(keys), scrub.Patterns(keys)
    forms = [*sorted(old._literals), *(key[:-1] for key in keys), b" ", b'"', b"\n", b"x" * 50]
    for spelling in (b"%%%02x", b"\\u%04x", b"&#%d;"):
        forms += [key[:-1] + spelling % key[-1] for key in keys]
        forms += [b"".join(spelling % code for code in key) for key in keys]
    masked = 0
    for seed in range(400):
        chance, scrubbers = random.Random(seed), (plain.scrub.Scrubber(old), scrub.Scrubber(new))
        data = chance.choice([b"", b'"']).join(chance.choices(forms, k=chance.randrange(6)))
        for piece in pieces_of(chance, data):
            wanted, found = (each.feed(piece) for each in scrubbers)
            assert found == wanted, seed
            masked += b"*" in found
        assert scrubbers[0].end() == scrubbers[1].end(), seed
    assert masked > 100
