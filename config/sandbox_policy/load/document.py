"""YAML text as plain data, with a way back from any value to its line.

Every scalar stays text, and the model decides what it means. So `no`, `~` and `1.10` are never
silently a boolean, a null and 1.1.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import yaml
from yaml.nodes import MappingNode, Node, SequenceNode

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.source import MAX_SIZE, too_large
from sandbox_policy.load.source import decode as decode

MAX_VALUES = 500_000
MAX_DEPTH = 32
_NULLS = ("", "null", "Null", "NULL")
_QUOTE_STARS = "put quotes around a value that starts with `*`"
_FIXES = {
    "alias": _QUOTE_STARS,
    "cannot start any token": "indent with spaces, not tabs, and quote a value that starts with @",
    "nesting depth": f"a policy has at most {MAX_DEPTH} levels",  # libyaml may see it first.
    "tab character": "indent with spaces, not tabs",
}
# What a line that was pasted from a page, a chat or a program brings along.
_PASTED = {
    "```": "remove the ``` lines",
    "\xa0": "replace the no-break spaces with plain ones",
    r"(?m)^[ \t]*/[/*]": "start a comment with `#`",
}
_STARTS_AS_JSON = re.compile(r'\s*(/[/*]|\{\s*("|/[/*]))')
_STRING_OR_COMMENT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|#.*|(?<![\w:/.*])(/[/*])')
_MAY_HOLD_SECRET = re.compile(r"""(key|token|secret|password)["']?\s*[:=]|//[^/\s]*@""", re.I)
_SURROGATE_PAIR = re.compile(r"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.I)


class Document:
    """`data` is built from the parser's events, so a limit stops it before the cost is paid."""

    def __init__(self, text: str, name: str) -> None:
        if len(text) > MAX_SIZE:
            raise too_large(name)
        self._text, self._name = text.removeprefix("\ufeff"), name
        self._values_left, self._aliased_left = MAX_VALUES, MAX_SIZE - len(text)
        self._anchors: dict[object, tuple[Any, Any]] = {}  # The first event, and the value.
        self._named: set[str] = set()
        self._refuse_json_comments()
        is_json = self._text.lstrip().startswith("{")
        self._yaml = _SURROGATE_PAIR.sub(_one_character, self._text) if is_json else self._text
        try:
            self.data = self._document(yaml.parse(self._yaml, yaml.CBaseLoader))
        except yaml.MarkedYAMLError as error:
            problem = " ".join(filter(None, (error.context, error.problem)))
            fixes = [fix for mark, fix in _PASTED.items() if re.search(mark, text)]
            fix = next(iter(fixes + [fix for hint, fix in _FIXES.items() if hint in problem]), None)
            raise self._error(
                error.problem_mark.line + 1 if error.problem_mark else 1,
                f"this is not valid YAML: {problem}",
                fix or "check the indentation, brackets and quotes on this line and the one above",
            ) from None
        except (yaml.YAMLError, UnicodeError):
            lines = enumerate(self._text.replace("\t", " ").replace("\r", "").split("\n"), 1)
            line = next((n for n, text in lines if not text.isprintable()), 1)
            raise self._error(
                line, "the file holds a control character", "remove it, and save as UTF-8"
            ) from None

    @cached_property
    def root(self) -> Node | None:
        """The same with the place of each value, which costs too much to keep for every load."""
        root: Node | None = yaml.compose(self._yaml, yaml.CBaseLoader)
        return root

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.splitlines()

    def _refuse_json_comments(self) -> None:
        """YAML would take one in a list as the start of the next item."""
        if _STARTS_AS_JSON.match(self._text):
            for match in _STRING_OR_COMMENT.finditer(self._text):
                if match[1]:
                    line = self._text.count("\n", 0, match.start()) + 1
                    cause = f"`{match[1]}` starts a comment, and JSON has none"
                    raise self._error(line, cause, "remove the comment, or start it with ` #`")

    def _document(self, events: Iterator[Any]) -> Any:
        data: Any = None
        for event in events:
            if type(event) is yaml.DocumentStartEvent:
                if data is not None:
                    raise self._at(
                        event, "a second document starts here", "keep one policy in a file"
                    )
                data = self._value(next(events), events, 0)
        return {} if data is None else data

    def _value(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        """The value that `event` starts."""
        kind = type(event)
        if kind is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                raise self._at(event, "this alias names no finished value above it", _QUOTE_STARS)
            _, value = self._anchors[event.anchor]
            self._count_again(event, value, depth)
            return value
        self._values_left -= 1
        if self._values_left < 0 or depth > MAX_DEPTH:
            limit = f"{MAX_DEPTH} levels" if depth > MAX_DEPTH else f"{MAX_VALUES:,} values"
            cause = f"this goes past {limit}, the limit for a policy"
            raise self._at(event, cause, "check that it is the right file")
        if event.tag and event.tag[0] == "!":
            cause = "a `!` tag has no meaning in a policy"
            raise self._at(event, cause, "write the value itself, in quotes if it starts with `!`")
        if event.anchor:
            if event.anchor in self._named:
                raise self._at(event, "this anchor is given twice", "give each its own name")
            self._named.add(event.anchor)
        if kind is yaml.ScalarEvent:
            value = event.value
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(events, depth + 1)
        else:
            value = []
            while type(item := next(events)) is not yaml.SequenceEndEvent:
                value.append(self._value(item, events, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = event, value
        return value

    def _mapping(self, events: Iterator[Any], depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        lines: dict[str, int] = {}
        while type(event := next(events)) is not yaml.MappingEndEvent:
            key = self._value(event, events, depth)
            if not isinstance(key, str):
                raise self._at(event, "this key is not a word", "check the brackets")
            if key in lines:
                cause = f"`{key}` is given twice, here and on line {lines[key]}"
                raise self._at(event, cause, "merge the two into one")
            lines[key] = event.start_mark.line + 1
            value = self._value(event := next(events), events, depth)
            if type(event) is yaml.AliasEvent:
                event, _ = self._anchors[event.anchor]
            found[key] = None if value in _NULLS and not event.style else value
        return found

    def _count_again(self, alias: Any, value: Any, depth: int) -> None:
        self._values_left -= 1
        self._aliased_left -= len(value) if isinstance(value, str) else 0
        if self._values_left < 0 or self._aliased_left < 0 or depth > MAX_DEPTH:
            raise self._at(alias, "the aliases expand too far", "write the values out")
        if isinstance(value, list | dict):
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                self._count_again(alias, item, depth + 1)

    def _at(self, event: Any, cause: str, fix: str) -> PolicyError:
        return self._error(event.start_mark.line + 1, cause, fix)

    def error_at(self, place: tuple[str | int, ...], cause: str, fix: str) -> PolicyError:
        """An error on the line of the deepest part of `place` that the file holds."""
        node = self.root
        line = node.start_mark.line if node else 0
        for step in place:
            if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                marked = node = node.value[step]
            elif isinstance(node, MappingNode) and any(k.value == step for k, _ in node.value):
                marked, node = next(pair for pair in node.value if pair[0].value == step)
            else:
                break
            line = marked.start_mark.line
        error = self._error(line + 1, cause, fix)
        if "key" in place or "credentials" in place:
            error.text = ""  # A real key may have been pasted there by mistake.
        return error

    def _error(self, line: int, cause: str, fix: str) -> PolicyError:
        text = "".join(self._lines[line - 1 : line]).strip().expandtabs(1)
        shown = "" if _MAY_HOLD_SECRET.search(text) else text[:200]
        return PolicyError(cause, fix, self._name, line, shown)


def _one_character(match: re.Match[str]) -> str:
    """JSON writes a character past U+FFFF as two escapes, which YAML does not take."""
    return bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[0]
