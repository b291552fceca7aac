"""`list=allowed`: takes the tools that a call would be refused out of an MCP server's list."""

import json
import re
from collections.abc import Sequence

from sandbox_gateway.http.messages import Headers, Refusal, Request
from sandbox_gateway.inspect.document import quote
from sandbox_gateway.inspect.mcp import is_allowed
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.rules import Rule

_LONGEST = 4 << 20  # Of one message, which is parsed on the loop.
_MOST_NAMED = 32
_ASKS = re.compile(rb"tools\\?/list").search
# An event ends at an empty line, and a line at CRLF, LF or CR (HTML, 9.2.5).
_EVENT_END = re.compile(rb"(?>\r\n|\n|\r){2}")
_BOM = b"\xef\xbb\xbf"


async def tool_list(rules: Sequence[Rule], request: Request, body: Body) -> "ToolList | None":
    """A filter, if the reply may hold a list. A GET may resume the stream that was to bring it."""
    return ToolList(rules) if request.method == "GET" or _ASKS(await body.whole()) else None


class ToolList:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules, self._held, self._is_stream = rules, bytearray(), False
        self._hidden: dict[str, None] = {}
        self._count = 0

    def reads(self, status: int, headers: Headers) -> bool:
        kind = dict(headers).get(b"content-type", b"").partition(b";")[0].strip().lower()
        self._is_stream = kind == b"text/event-stream"
        return status == 200 and (self._is_stream or kind == b"application/json")

    def feed(self, data: bytes) -> bytes:
        searched, done, passed = max(len(self._held) - 3, 0), 0, []
        self._held += data
        if self._is_stream:
            for end in [match.end() for match in _EVENT_END.finditer(self._held, searched)]:
                passed.append(self._event(bytes(self._held[done:end])))
                done = end
            del self._held[:done]
        if len(self._held) > _LONGEST:
            reason = f"a message of the MCP server is over {_LONGEST >> 20} MiB, too long for list="
            raise Refusal(reason, 502, violation=False)
        return b"".join(passed)

    def end(self) -> bytes:
        rest = bytes(self._held)
        return self._event(rest) if self._is_stream else self._message(rest) or rest

    @property
    def altered(self) -> list[str]:
        more = self._count - len(self._hidden)
        named = [f"hid the MCP tool {name}" for name in self._hidden]
        return named + ([f"hid {more} more MCP tools"] if more else [])

    def _event(self, event: bytes) -> bytes:
        lines = event.removeprefix(_BOM).splitlines(keepends=True)
        data = [n for n, line in enumerate(lines) if line.startswith(b"data:")]
        if (changed := self._message(b"".join(lines[n][5:] for n in data))) is None:
            return event
        last = lines[data[-1]]
        for n in data:
            lines[n] = b""
        lines[data[-1]] = b"data: " + changed + last[len(last.rstrip(b"\r\n")) :]
        return b"".join(lines)

    def _message(self, data: bytes) -> bytes | None:
        """Without the refused tools, or None if it lists none."""
        try:
            document = json.loads(data) if b'"tools"' in data else None
        except (ValueError, RecursionError):  # The client cannot read it either.
            return None
        before = self._count
        for message in document if isinstance(document, list) else [document]:
            result = message.get("result") if isinstance(message, dict) else None
            if isinstance(result, dict) and isinstance(result.get("tools"), list):
                result["tools"] = list(filter(self._stays, result["tools"]))
        if self._count == before:
            return None
        text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.

    def _stays(self, tool: object) -> bool:
        name = tool.get("name") if isinstance(tool, dict) else None
        if all(is_allowed(rule, name) for rule in self._rules):
            return True
        self._count += 1
        if len(self._hidden) < _MOST_NAMED:
            self._hidden[quote(name)] = None
        return False
