"""What a call to a backend may cost before it is sent, and how to make it fit what is left.

The figures below are what a budget takes on trust. docs/inference.md states each.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sandbox_gateway.inspect.document import fields, fold

LONGEST_REPLY = 128_000  # Reserved for a call that sets no limit of its own.
LONGEST_INPUT = 1_050_000  # A context window, reserved for input whose size cannot be seen.
LARGEST_IMAGE = 50_000
TOOL_PROMPT = 10_000  # What a provider adds to the input for one type of tool.
TOOL_ROUNDS = 10  # How often a provider's own tools call the model again.
SHORTEST_REPLY = 16  # The lowest limit that the Responses API takes.
_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1600
_SAFE_LIMIT = 4096  # A higher limit is an error on some models.
# Only the names that a route obeys: a limit under any other would shrink the charge for nothing.
_LIMIT_NAMES = {
    "messages": ("max_tokens",),
    "chat": ("max_completion_tokens", "max_tokens"),
    "responses": ("max_output_tokens",),
    "generate": ("maxOutputTokens", "max_output_tokens"),
}
_OVERRIDE = "n_predict"  # llama.cpp prefers it to any of those.
_COPIES = ("n", "bestof", "candidatecount", "ncmpl")
_BLOB = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/_-]{8192,}')


class Stored(NamedTuple):
    """What naming one of the sandbox's own replies, or an item of one, brings into a call."""

    tokens: int
    hosted: bool = False  # A conversation keeps the tools that were added to it.


class Bulk(NamedTuple):
    """A body's bytes: all, and those outside its long runs of base64, which are `blobs`."""

    size: int
    plain: int
    blobs: int


def bulk_of(data: bytes) -> Bulk:
    if b";base64," not in data and b'"data":' not in data:  # Far quicker than the pattern.
        return Bulk(len(data), len(data), 0)
    plain, blobs = _BLOB.subn(b"", data)
    return Bulk(len(data), len(plain), blobs)


@dataclass(slots=True)
class Load:
    """What a call costs beyond the text that it carries."""

    images: int = 0
    image_bytes: int = 0  # Of those that are sent inline.
    tool_types: set[str] = field(default_factory=set)
    recalled: int = 0  # Tokens of the sandbox's own replies that it names.
    named: str = ""  # Where it first names other input, which the provider will load.
    packed: bool = False  # It carries what may outgrow its bytes, such as a PDF.
    hosted: bool = False  # The provider runs tools.
    rounds: int = 0  # Other reasons to run a model again, such as a fallback.

    def add(self, later: "Load") -> None:
        self.images += later.images
        self.image_bytes += later.image_bytes
        self.tool_types |= later.tool_types
        self.recalled += later.recalled
        self.named = self.named or later.named
        self.packed |= later.packed
        self.hosted |= later.hosted
        self.rounds += later.rounds


class Cost:
    """`most` is a bound: a token for every byte, all that is named, and the whole reply.

    `least` must be left for the call to be sent at all. `unseen_input` is charged when a server
    counts nothing. Unlike `likely_input`, it discounts only what will be taken for an image.
    """

    def __init__(
        self, endpoint: str | None, bulk: Bulk, document: dict[str, Any], load: Load | None = None
    ) -> None:
        self.load = load = load or Load()
        self._endpoint, self._names = endpoint, _LIMIT_NAMES.get(endpoint or "", ())
        self._section = None
        if endpoint == "generate":
            spelled = (key for key in document if fold(key) == "generationconfig")
            self._section = next(spelled, "generationConfig")
        written = self._settings(document)
        settings = fields(written)
        self.copies = max(_number(settings.get(key)) or 1 for key in _COPIES)
        # A server may obey another spelling, or ignore it, so one can only add to the charge.
        self._stated = any(written.get(name) is not None for name in self._names)
        values = [written[key] for key in self._limit_keys(written)]
        self._has_zero = 0 in map(_number, values)  # Any other number might raise it.
        limits = [self._reply_under(value) for value in values]
        self.limit = max(limits) if self._stated else max([LONGEST_REPLY, *limits])
        if endpoint == "embed":
            self.limit = 0

        text = bulk.size - load.image_bytes
        loaded = LONGEST_INPUT if load.named else min(load.recalled, LONGEST_INPUT)
        added = loaded + load.images * LARGEST_IMAGE + len(load.tool_types) * TOOL_PROMPT
        if load.packed or load.hosted:
            added = LONGEST_INPUT
        self.input = max(text, min(text + added, LONGEST_INPUT))
        self.rounds = load.rounds + TOOL_ROUNDS * load.hosted
        self.likely_input = min(_tokens(bulk.plain, bulk.blobs) + loaded, self.input)
        self.unseen_input = min(_tokens(text, load.images) + loaded, self.input)

        # Anthropic refuses a limit that leaves no room after the thinking.
        thinking = settings.get("thinking")
        floor = _number(thinking.get("budget_tokens")) if isinstance(thinking, dict) else None
        shortest = min((floor or 0) + SHORTEST_REPLY, self.limit)
        self.least = self.likely_input + self.copies * shortest

    @property
    def output(self) -> int:
        return self.copies * self.limit

    @property
    def most(self) -> int:
        again = self.copies * self.rounds * (self.input + max(self.limit, LONGEST_REPLY))
        return min(self.input + self.output + again, 1 << 48)  # Its store must not overflow.

    def fit(self, granted: int) -> bool:
        """Lower the limit on the reply to what is left. If it changed, `write` must follow."""
        room = (granted - self.likely_input) // self.copies
        if room >= self.limit or not self._names or self._has_zero:
            return False
        if not self._stated and room > _SAFE_LIMIT and self.copies == 1:
            return False
        self.limit = room
        return True

    def write(self, document: dict[str, Any]) -> None:
        settings = self._settings(document)
        for key in self._limit_keys(settings):
            settings[key] = min(self.limit, self._reply_under(settings[key]))
        if not self._stated:
            settings[self._names[0]] = self.limit
        if self._section:
            document[self._section] = settings

    def _limit_keys(self, settings: dict[str, Any]) -> list[str]:
        names = {fold(name) for name in (*self._names, _OVERRIDE)}
        return [key for key, value in settings.items() if value is not None and fold(key) in names]

    def _reply_under(self, limit: object) -> int:
        """Anthropic's 0 only fills the cache. Elsewhere, some servers take it for no limit."""
        number = _number(limit)
        return 0 if number == 0 and self._endpoint == "messages" else number or LONGEST_REPLY

    def _settings(self, document: dict[str, Any]) -> dict[str, Any]:
        section = document.get(self._section) if self._section else document
        return section if isinstance(section, dict) else {}


def _tokens(size: int, images: int) -> int:
    return size // _BYTES_PER_TOKEN + images * _TOKENS_PER_IMAGE


def _number(value: object) -> int | None:
    """Servers take "8" and 8.0 for 8, and -1 for no limit."""
    try:
        number = int(float(value)) if isinstance(value, int | float | str) else -1
    except (ValueError, OverflowError):
        return None
    return min(number, 1 << 24) if number >= 0 else None
