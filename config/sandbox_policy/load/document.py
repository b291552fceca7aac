"""YAML text as plain data, with a way back from any value to its line.

Every scalar stays text, and the model decides what it means. So `no`, `~` and `1.10` are never
silently a boolean, a null and 1.1.
"""

import json
import re
from typing import Any

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from sandbox_policy.errors import PolicyError

_NULLS = ("", "null", "Null", "NULL")
_FIXES = {
    "alias": "put quotes around a value that starts with `*`",
    "cannot start any token": "indent with spaces, not tabs, and quote a value that starts with @",
    "tab character": "indent with spaces, not tabs",
    "another document": "keep one policy in a file",
}
# What a line that was pasted from a page or a chat brings along.
_PASTED = {"```": "remove the ``` lines", "\xa0": "replace the no-break spaces with plain ones"}
_MAY_HOLD_SECRET = re.compile(r"""(key|token|secret|password)["']?\s*[:=]|//[^/\s]*@""", re.I)
_SURROGATE_PAIR = re.compile(r"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.I)
_ALIASED = 1_000_000


def decode(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # YAML 1.2 section 5.2 has the same rule.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError("the file is not UTF-8 text", "save it as UTF-8", name, line) from None


class Document:
    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text.removeprefix("\ufeff"), name
        self._values_left = len(text) + _ALIASED
        is_json = self._text.lstrip().startswith("{")
        try:
            source = _SURROGATE_PAIR.sub(_one_character, self._text) if is_json else self._text
            self.root: Node | None = yaml.compose(source, yaml.CBaseLoader)
            self.data = self._plain(self.root) if self.root else {}
        except yaml.MarkedYAMLError as error:
            problem = " ".join(filter(None, (error.context, error.problem)))
            fixes = [fix for mark, fix in _PASTED.items() if mark in text]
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
        except RecursionError:
            raise self._error(1, "a value contains itself", "remove the YAML alias") from None

    def _plain(self, node: Node) -> Any:
        if type(node) is ScalarNode:
            return node.value
        self._values_left -= len(node.value)
        if self._values_left < 0:
            raise self._error(1, "the aliases expand too far", "write the values out")
        if type(node) is SequenceNode:
            return [self._plain(item) for item in node.value]
        found: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if type(key) is not ScalarNode:
                raise self._error(line, "this key is not a word", "check the brackets")
            if key.value in found:
                first = next(k for k, _ in node.value if k.value == key.value).start_mark.line + 1
                cause = f"`{key.value}` is given twice, here and on line {first}"
                raise self._error(line, cause, "merge the two into one")
            empty = type(value) is ScalarNode and not value.style and value.value in _NULLS
            found[key.value] = None if empty else self._plain(value)
        return found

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
        text = "".join(self._text.splitlines()[line - 1 : line]).strip().expandtabs(1)
        shown = "" if _MAY_HOLD_SECRET.search(text) else text[:200]
        return PolicyError(cause, fix, self._name, line, shown)


def _one_character(match: re.Match[str]) -> str:
    """JSON writes a character past U+FFFF as two escapes, which YAML does not take."""
    return bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[0]
