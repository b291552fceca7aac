"""Reads token counts out of a backend's reply as it passes, without delaying it."""

import json
import re
from typing import Any

from sandbox_policy.sealed import Api

_ANTHROPIC_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
# A reply is parsed on the loop, so of a larger object or event only the end is read.
_MAX_BYTES, _MAX_VALUES, _END = 8 << 20, 50_000, 16 << 10
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits[:20]))  # `int` is quadratic.
# Only a line with one of these can change the counts. A chat's chunks all say `"usage":null`, and
# tell nothing unless they have one of the second kind too, which an escape might spell.
_TELLING = re.compile(rb'"(?:usage|error")')
_TELLING_BESIDE_NULL = re.compile(rb'"(?:usage(?!": ?null)|(?:error|output|audio|failed)")')
_FEW_LINES = 1024  # Bytes.
_MODELS_OWN = ("reasoning", "function_call", "custom_tool_call")


class Meter:
    """Follows one reply: server-sent events, a JSON object, or a JSON array of chunks.

    `tokens` is the provider's latest total, `output` the part of it that the model wrote,
    and `cached` the part that was read from a cache.
    `final` says that no later one is due. `ids` has what an OpenAI backend stored, each with
    whether it is output alone. With `hide`, a chat's chunk of usage is taken out of the stream.
    """

    def __init__(self, api: Api, limit: int, hide: bool = False) -> None:
        self.tokens: int | None = None
        self.final = self.ended = self.failed = self.unfinished = False
        self.size = self.output = self.cached = 0
        self.ids: list[tuple[str, bool]] = []
        self._api, self._limit, self._hide = api, min(limit, _MAX_BYTES), hide
        self._pending = bytearray()
        self._passed = 0  # How much of that has been passed on, with `hide`.
        self._is_stream: bool | None = None
        self._cut = self._hiding = False
        self._anthropic: dict[str, Any] = {}

    def feed(self, data: bytes) -> bytes:
        """Returns what to pass on now."""
        self.size += len(data)
        if self._is_stream is None:
            if not (start := data.lstrip()[:1]):
                return data
            self._is_stream = start not in b"{["  # Compatible servers mislabel their replies.
        if not self._is_stream:
            return self._feed_lines(data)
        if not self._pending and data.endswith(b"\n"):
            return self._whole_lines(data)
        # The end of a line that has begun, whole lines, and the start of one more.
        first, last = data.find(b"\n") + 1 if self._pending else 0, data.rfind(b"\n") + 1
        head, lines, tail = data[:first], data[first:last], data[last:]
        head = head and self._feed_lines(head)
        return head + (lines and self._whole_lines(lines)) + (tail and self._feed_lines(tail))

    def _whole_lines(self, lines: bytes) -> bytes:
        if self._skips(lines):
            return lines
        half = lines.rfind(b"\n", 0, len(lines) // 2) + 1
        if half < _FEW_LINES:
            return self._feed_lines(lines)
        return self._whole_lines(lines[:half]) + self._whole_lines(lines[half:])

    def _skips(self, lines: bytes) -> bool:
        """Take in whole lines at once, if none needs to be read."""
        if self._cut or self._hiding or self._passed or lines.find(b"[DONE]") >= 0:
            return False
        if _TELLING.search(lines) and (_TELLING_BESIDE_NULL.search(lines) or b"\\u00" in lines):
            return False
        self.unfinished = self.unfinished or b"\ndata:" in b"\n" + lines
        return True

    def _feed_lines(self, data: bytes) -> bytes:
        self._pending += data
        passed = []
        if self._is_stream and b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            passed = [self._unpassed(line) + b"\n" for line in lines if self._line(line)]
        if self._hide and len(self._pending) > _END:  # Too long to be the chunk of usage.
            passed.append(self._unpassed(self._pending))
            self._passed = len(self._pending)
        if len(self._pending) > self._limit:
            del self._pending[:-_END]
            self._cut, self._passed = True, min(self._passed, len(self._pending))
        return b"".join(passed) if self._hide and self._is_stream else data

    def end(self) -> bytes:
        """Returns whatever was kept back."""
        self.ended = True
        if not self._is_stream:
            self._read(self._pending)
        elif self._line(self._pending) and self._hide:
            return bytes(self._unpassed(self._pending))
        return b""

    def _unpassed(self, line: bytearray) -> bytearray:
        passed, self._passed = self._passed, 0
        return line[passed:]

    def _line(self, line: bytearray) -> bool:
        """Whether the client asked for this line."""
        if not line.startswith(b"data:") or self._cut:
            ends_hidden = self._hiding and not line.strip()
            self._cut = self._hiding = False
            return not ends_hidden
        self.unfinished = line[5:16].strip() != b"[DONE]"
        self.ended |= not self.unfinished
        self._hiding = False
        if b'"usage' in line or b'"error"' in line:
            events = self._read(line[5:])
            self._hiding = not self._passed and any(map(_is_only_usage, events))
        return not self._hiding

    def _read(self, text: bytearray) -> list[dict[str, Any]]:
        if self._cut or sum(map(text.count, (b",", b"[", b"{"))) > _MAX_VALUES:
            # This parses only if the key is the outermost object's, and so is not an echo.
            text = bytearray(b'{"usage') + text[-_END:].rpartition(b'"usage')[2]
        try:
            document = _DECODER.decode(text.decode())
        except (ValueError, RecursionError):
            self.failed |= self._is_stream is False
            return []
        events = _objects(document if isinstance(document, list) else [document])
        for event in events:
            self.failed |= bool(event.get("error")) or event.get("type") == "error"
            _READERS[self._api](self, event)
        return events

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
        self.output = _sum(self._anthropic, "output_tokens")
        self.cached = _sum(self._anthropic, "cache_read_input_tokens")
        goes_on = _object(event, "delta").get("stop_reason", "") is None
        self.final = event.get("type") != "message_start" and not goes_on

    def _openai_event(self, event: dict[str, Any]) -> None:
        reply, choices = _object(event, "response") or event, _objects(event.get("choices"))
        self.failed |= reply.get("status") == "failed"
        stored = [reply, *_objects(reply["output"])] if "output" in reply else []
        stored += [_object(_object(choice, "message"), "audio") for choice in choices]
        for item in stored:
            if isinstance(item.get("id"), str):
                is_output = item.get("type") in _MODELS_OWN or item.get("role") == "assistant"
                self.ids.append((item["id"], is_output))
        if not (usage := _object(reply, "usage")):
            return
        self.output = _sum(usage, "output_tokens", "completion_tokens")
        details = _object(usage, "input_tokens_details") or _object(usage, "prompt_tokens_details")
        self.cached = _sum(details, "cached_tokens")
        parts = _sum(usage, "input_tokens", "prompt_tokens") + self.output
        hosted = _objects(list(_object(reply, "tool_usage").values()))
        self.tokens = max(_sum(usage, "total_tokens"), parts)
        self.tokens += sum(_sum(tool, "total_tokens") for tool in hosted)
        # Some servers put running totals on every event.
        self.final = reply.get("status") not in ("queued", "in_progress") and (
            not self._is_stream or all(choice.get("finish_reason") for choice in choices)
        )

    def _gemini_event(self, event: dict[str, Any]) -> None:
        if usage := _object(event, "usageMetadata"):
            self.tokens = max(_sum(usage, "totalTokenCount"), _sum(usage, "promptTokenCount"))
            self.output = self.tokens - _sum(usage, "promptTokenCount")
            self.cached = _sum(usage, "cachedContentTokenCount")
            stopped = any(each.get("finishReason") for each in _objects(event.get("candidates")))
            blocked = "blockReason" in _object(event, "promptFeedback")
            self.final |= stopped or blocked or not self._is_stream


_READERS = {
    "anthropic": Meter._anthropic_event,
    "openai": Meter._openai_event,
    "gemini": Meter._gemini_event,
}


def _is_only_usage(event: dict[str, Any]) -> bool:
    return bool(event.get("usage")) and not event.get("choices") and not event.get("error")


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _sum(usage: dict[str, Any], *names: str) -> int:
    """A hostile backend must not be able to refill a budget, or overflow its store."""
    counts = (usage.get(name) for name in names)
    return sum(min(count, 1 << 40) for count in counts if type(count) is int and count > 0)
