"""Reads token counts out of a backend's reply as it passes, without delaying it."""

import json
from typing import Any

from sandbox_policy.sealed import Api

_ANTHROPIC_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class Meter:
    """Follows one reply: server-sent events, a JSON object, or a JSON array of chunks.

    `tokens` is the provider's latest total, and `final` says that no later one is due. `ids`
    names what an OpenAI backend stored. A reply past `limit` is passed on but not read.
    """

    def __init__(self, api: Api, limit: int) -> None:
        self.tokens: int | None = None
        self.final = self.ended = False
        self.size = 0
        self.ids: list[str] = []
        self._api, self._limit = api, limit
        self._pending = bytearray()
        self._is_stream: bool | None = None
        self._anthropic: dict[str, Any] = {}

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        if self._is_stream is None and (start := data.lstrip()[:1]):
            self._is_stream = start not in b"{["  # Compatible servers mislabel their replies.
        self._pending += data
        if self._is_stream and b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self._line(line)
        if len(self._pending) > self._limit:
            self._pending.clear()

    def end(self) -> None:
        if self._is_stream:
            self._line(self._pending)
        else:
            self._read(self._pending)
        self.ended = True

    def _line(self, line: bytearray) -> None:
        if line.startswith(b"data:") and b'"usage' in line:
            self._read(line[5:])

    def _read(self, text: bytearray) -> None:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            return
        for event in _objects(document if isinstance(document, list) else [document]):
            _READERS[self._api](self, event)

    def _anthropic_event(self, event: dict[str, Any]) -> None:
        usage = _object(event, "usage") or _object(_object(event, "message"), "usage")
        if not usage:
            return
        # Each event's running totals replace only the fields that it names.
        self._anthropic.update((key, value) for key, value in usage.items() if value is not None)
        names = (*_ANTHROPIC_INPUT, "output_tokens")
        # Compaction and advisor tokens appear only among the iterations.
        steps = sum(_sum(step, *names) for step in _objects(self._anthropic.get("iterations")))
        self.tokens = max(_sum(self._anthropic, *names), steps)
        self.final = event.get("type") != "message_start"

    def _openai_event(self, event: dict[str, Any]) -> None:
        reply = _object(event, "response") or event
        if "output" in reply:
            items = (reply, *_objects(reply["output"]))
            self.ids += [item["id"] for item in items if isinstance(item.get("id"), str)]
        if not (usage := _object(reply, "usage")):
            return
        parts = _sum(usage, "input_tokens", "output_tokens", "prompt_tokens", "completion_tokens")
        hosted = _objects(list(_object(reply, "tool_usage").values()))
        self.tokens = max(_sum(usage, "total_tokens"), parts)
        self.tokens += sum(_sum(tool, "total_tokens") for tool in hosted)
        # Some servers put running totals on every chunk of a chat.
        self.final = all(choice.get("finish_reason") for choice in _objects(reply.get("choices")))

    def _gemini_event(self, event: dict[str, Any]) -> None:
        if usage := _object(event, "usageMetadata"):
            self.tokens = max(_sum(usage, "totalTokenCount"), _sum(usage, "promptTokenCount"))


_READERS = {
    "anthropic": Meter._anthropic_event,
    "openai": Meter._openai_event,
    "gemini": Meter._gemini_event,
}


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _sum(usage: dict[str, Any], *names: str) -> int:
    """A hostile backend must not be able to refill a budget, or overflow its store."""
    counts = (usage.get(name) for name in names)
    return sum(min(count, 1 << 40) for count in counts if type(count) is int and count > 0)
