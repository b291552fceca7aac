"""What a call to a backend may cost before it is sent, and how to make it fit what is left."""

import re
from collections.abc import Sequence
from typing import Any

from sandbox_gateway.inspect.document import fields, fold

# No model's reply is longer, so this is reserved for a call that sets no limit of its own.
LONGEST_REPLY = 128_000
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


class Cost:
    """`likely_input` is an estimate. `most` counts a token for every byte, and the whole reply.

    `unseen_input` is the estimate that is charged, which the sender must not be able to lower:
    it discounts only `images`, the sizes of those that the provider will take for images.
    """

    def __init__(
        self,
        endpoint: str | None,
        data: bytes,
        document: dict[str, Any],
        images: Sequence[int] = (),
    ) -> None:
        self._names = _LIMIT_NAMES.get(endpoint or "", ())
        self._section = None
        if endpoint == "generate":
            spelled = (key for key in document if fold(key) == "generationconfig")
            self._section = next(spelled, "generationConfig")
        written = self._settings(document)
        settings = fields(written)
        self._stated = [name for name in self._names if written.get(name) is not None]
        if self._stated and _OVERRIDE in written:
            self._stated.append(_OVERRIDE)
        limits = [written[name] for name in self._stated]
        self._copies = max(_count(settings.get(key), 1) for key in _COPIES)
        self._limit = max((_count(n, LONGEST_REPLY) for n in limits), default=LONGEST_REPLY)
        if endpoint == "embed":
            self._limit = 0
        thinking = settings.get("thinking")
        floor = _count(thinking.get("budget_tokens"), 0) if isinstance(thinking, dict) else 0
        text, blobs = _BLOB.subn(b"", data)
        self.likely_input = _tokens(len(text), blobs)
        self.unseen_input = _tokens(len(data) - sum(images), len(images))
        self.output = self._copies * self._limit
        self.most = len(data) + self.output
        # Anthropic refuses a limit that leaves no room after the thinking.
        self.least = self.likely_input + self._copies * min(floor + SHORTEST_REPLY, self._limit)

    def fit(self, granted: int) -> bool:
        """Lower the limit on the reply to what is left. If it changed, `write` must follow."""
        room = (granted - self.likely_input) // self._copies
        if room >= self._limit or not self._stated and (room > _SAFE_LIMIT or not self._names):
            return False
        self._limit, self.output = room, room * self._copies
        return True

    def write(self, document: dict[str, Any]) -> None:
        settings = self._settings(document)
        for name in self._stated or self._names[:1]:
            settings[name] = min(self._limit, _count(settings.get(name), self._limit))
        if self._section:
            document[self._section] = settings

    def _settings(self, document: dict[str, Any]) -> dict[str, Any]:
        section = document.get(self._section) if self._section else document
        return section if isinstance(section, dict) else {}


def _tokens(size: int, images: int) -> int:
    return size // _BYTES_PER_TOKEN + images * _TOKENS_PER_IMAGE


def _count(value: object, otherwise: int) -> int:
    """Servers take "8" and 8.0 for 8, and -1 for no limit."""
    try:
        number = int(float(value)) if isinstance(value, int | float | str) else 0
    except (ValueError, OverflowError):
        return otherwise
    return min(number, 1 << 24) if number > 0 else otherwise
