"""The line that a value of a sealed policy came from. It is for messages, and decides nothing."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.document import Document
from sandbox_policy.load.resolve import Place
from sandbox_policy.load.source import read_text
from sandbox_policy.rules import parse_rule
from sandbox_policy.sealed import Policy

_WORD = re.compile(r"[^\s,()`$]+")
_MOST_WORDS = 24


class Lines:
    def __init__(self, policy: Policy, text: str | None = None, name: str = "") -> None:
        """`text` is that of the policy's own file, `name`, if it cannot be read again."""
        self._workdir = policy.workdir
        self._documents = [] if text is None else [Document(text, name)]
        for file in (policy.source if text is None else None, *policy.bases):
            if file and os.path.isfile(file):
                with suppress(PolicyError):  # It has changed since.
                    self._documents.append(Document(read_text(file), file))
        self._items = cache(self._items_under)

    def error(self, key: str, about: str, cause: str, fix: str) -> PolicyError:
        """On the item of `key` that `about` names, else on the key, else on no line."""
        items = self._items(key)
        words = [word.rstrip(":") for word in _WORD.findall(about)[:_MOST_WORDS]]
        # A rule or a path may have spaces in it, and the longest spelling is the surest.
        runs = (words[a:b] for a in range(len(words)) for b in range(a + 1, len(words) + 1))
        named = [text for text in map(" ".join, runs) if text in items]
        if found := items.get(max(named, key=len, default="")):
            return found[0].error_at(found[1], cause, fix)
        return PolicyError(cause, fix)

    def item(self, key: str, path: str) -> PolicyError | None:
        """The place of the item of `key` that is `path`, if one is."""
        found = self._items(key).get(path)
        return found[0].error_at(found[1], "", "") if found else None

    def _items_under(self, key: str) -> dict[str, tuple[Document, Place]]:
        """By each way to spell it. The key itself is under "", if a file has it."""
        found: dict[str, tuple[Document, Place]] = {}
        for document in self._documents:
            value, place = document.data, tuple[str, ...]()
            for name in key.split("."):
                if not isinstance(value, dict):
                    break
                value, place = value.get(name), (*place, name)
            if value is not None:
                found.setdefault("", (document, place))
            for index, item in enumerate(value) if isinstance(value, list) else ():
                for text in self._spellings(item):
                    words = (word.rstrip(":") for word in _WORD.findall(text))
                    for spelt in filter(None, (text, " ".join(words))):
                        found.setdefault(spelt, (document, (*place, index)))
        return found

    def _spellings(self, item: Any) -> Iterator[str]:
        if isinstance(item, dict | list):
            inner: Sequence[Any] = [*item, *item.values()] if isinstance(item, dict) else item
            for each in inner:
                yield from self._spellings(each)
        elif isinstance(item, str) and "->" in item.replace("→", "->"):
            with suppress(PolicyError):
                yield str(parse_rule(item))
        elif isinstance(item, str):
            yield from (item, item.lower(), item.rstrip("/"), re.split("[= ]", item)[0])
            yield os.path.normpath(os.path.join(self._workdir, os.path.expanduser(item)))
