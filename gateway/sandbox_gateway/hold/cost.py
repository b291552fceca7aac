"""What a call to a backend may cost before it is sent, and how to make it fit what is left."""

import re
from typing import Any

from sandbox_gateway.hold.document import fields, fold

# No model's reply is longer, so this is held for a call that sets no limit of its own.
LONGEST_REPLY = 128_000
SHORTEST_REPLY = 16  # The lowest limit that the Responses API takes.
_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1600
_SAFE_LIMIT = 4096  # A higher limit is an error on some models.
_LIMITS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens", "npredict")
_COPIES = ("n", "bestof", "candidatecount", "ncmpl")
_LIMIT_NAME = {"chat": "max_completion_tokens", "responses": "max_output_tokens"}
_BLOB = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/_-]{8192,}')


class Cost:
    """`likely_input` is an estimate. `most` counts a token for every byte, and the whole reply."""

    def __init__(self, endpoint: str | None, data: bytes, document: dict[str, Any]) -> None:
        self._endpoint, self._document = endpoint, document
        self._settings = document
        for key, value in document.items():
            if endpoint == "generate" and fold(key) == "generationconfig":
                self._settings = value if isinstance(value, dict) else {}
        settings = fields(self._settings)
        limits = [settings[key] for key in _LIMITS if settings.get(key) is not None]
        self._stated = bool(limits)
        self._copies = max(_count(settings.get(key), 1) for key in _COPIES)
        self._limit = max((_count(n, LONGEST_REPLY) for n in limits), default=LONGEST_REPLY)
        if endpoint == "embed":
            self._limit = 0
        thinking = settings.get("thinking")
        floor = _count(thinking.get("budget_tokens"), 0) if isinstance(thinking, dict) else 0
        text, images = _BLOB.subn(b"", data)
        self.likely_input = len(text) // _BYTES_PER_TOKEN + images * _TOKENS_PER_IMAGE
        self.most = len(data) + self.output
        # Anthropic refuses a limit that leaves no room after the thinking.
        self.least = self.likely_input + self._copies * min(floor + SHORTEST_REPLY, self._limit)

    @property
    def output(self) -> int:
        return self._copies * self._limit

    def fit(self, granted: int) -> bool:
        """Lower the document's limit on its reply to what is left. Returns whether it changed."""
        room = (granted - self.likely_input) // self._copies
        if room >= self._limit:
            return False
        if self._stated:
            for key, value in self._settings.items():
                if fold(key) in _LIMITS and value is not None:
                    self._settings[key] = min(room, _count(value, room))
        elif room > _SAFE_LIMIT:
            return False
        elif self._endpoint == "generate":
            if self._settings is self._document:
                self._settings = self._document["generationConfig"] = {}
            self._settings["maxOutputTokens"] = room
        elif self._endpoint in _LIMIT_NAME:
            self._settings[_LIMIT_NAME[self._endpoint]] = room
        else:
            return False
        self._limit = room
        return True


def _count(value: object, otherwise: int) -> int:
    """Servers take "8" and 8.0 for 8, and -1 for no limit."""
    try:
        number = int(float(value)) if isinstance(value, int | float | str) else 0
    except (ValueError, OverflowError):
        return otherwise
    return min(number, 1 << 24) if number > 0 else otherwise
