"""What a coding agent posts to a model, turn by turn, and the events that it gets back."""

import json
import random
from collections.abc import Iterator
from typing import Any

MODEL = "claude-bench"
_WORDS = (
    *"the of a to in is that for with file test value error return self import def class".split(),
    *("x[0],", '"name":', "{key}", "f(a, b)", "50%", "a + b", "→", "done.\n", "\n    "),
)
_MARK = {"cache_control": {"type": "ephemeral"}}


def turns(messages: int, seed: int) -> Iterator[bytes]:
    """The first has this many messages, of 800 bytes on average. Each next one has two more."""
    chance = random.Random(seed)
    texts = [_text(chance, chance.randrange(120, 310)) for _ in range(64)]
    tools = [_tool(chance, number) for number in range(16)]
    system = [{"type": "text", "text": _text(chance, 1200), **_MARK}]
    head = b'{"model":"%b","max_tokens":8192,"messages":[' % MODEL.encode()
    tail = b"]," + _json({"system": system, "tools": tools, "stream": True})[1:]
    history = [_json({"role": "user", "content": f"Task {seed}. {texts[0]}"})]
    while True:
        call = f"toolu_{chance.getrandbits(96):024x}"
        arguments = {"path": f"src/part{len(history)}.py", "limit": chance.randrange(500)}
        said = {"type": "text", "text": _text(chance, 20)}
        used = {"type": "tool_use", "id": call, "name": "tool0", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": call, "content": chance.choice(texts)}
        history.append(_json({"role": "assistant", "content": [said, used]}))
        if len(history) >= messages:  # The mark of the provider's cache moves to the last one.
            last = _json({"role": "user", "content": [result | _MARK]})
            yield head + b",".join([*history, last]) + tail
        history.append(_json({"role": "user", "content": [result]}))


def events(count: int) -> list[bytes]:
    chance = random.Random(0)
    start = {"message": {"id": "msg_1", "usage": {"input_tokens": 100, "output_tokens": 1}}}
    end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": count}}
    deltas = [{"type": "text_delta", "text": _text(chance, 2)} for _ in range(count - 3)]
    return [
        _event("message_start", start),
        *(_event("content_block_delta", {"index": 0, "delta": delta}) for delta in deltas),
        _event("message_delta", end),
        _event("message_stop", {}),
    ]


def _tool(chance: random.Random, number: int) -> dict[str, Any]:
    names = ("path", "limit", "url", "model")
    properties = {name: {"type": "string", "description": _text(chance, 15)} for name in names}
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    return {"name": f"tool{number}", "description": _text(chance, 200), "input_schema": schema}


def _event(kind: str, fields: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), _json({"type": kind, **fields}))


def _text(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(_WORDS, k=words))


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
