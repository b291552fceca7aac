"""`args=`: whether the arguments of one MCP call are within a rule's bounds."""

import json
import re
from fnmatch import fnmatchcase
from typing import Any
from unicodedata import normalize

from sandbox_gateway.inspect.document import fields, quote
from sandbox_policy.arguments import bounds
from sandbox_policy.readings import decode
from sandbox_policy.rules import Rule

_LONGEST = 8192
# A server may read the value as a path, a URL or a C string, and so leave what a star covers.
_CLIMBS = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\;?# ])|[\x00-\x1f]").search
_ABSENT = object()


def fault(rule: Rule, tool: str, message: dict[str, Any]) -> str | None:
    """Why the call is refused, if it is."""
    for bound in bounds(rule.args):
        if not fnmatchcase(tool, bound.tool):
            continue
        what = f"the argument {bound.name} of {quote(tool)}"
        value = _find(message, ["params", "arguments", *bound.name.split(".")])
        if value is _ABSENT or value == []:  # The server would choose, and may choose everything.
            return f"{what} is bounded by args=, so it must be given"
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict | list):
                return f"{what} is bounded by args=, so it cannot hold {quote(item)}"
            text = item if isinstance(item, str) else json.dumps(item)
            if len(text) > _LONGEST:
                return f"{what} is bounded by args=, so it cannot be over {_LONGEST} characters"
            if not any(fnmatchcase(text, glob) for glob in bound.values):
                return f"{what} is not {' or '.join(map(ascii, bound.values))}, as args= requires"
            if _CLIMBS(normalize("NFKC", decode(decode(text)))):
                return f"{what} is bounded by args=, so it cannot hold `..` or a control character"
    return None


def _find(value: Any, keys: list[str]) -> Any:
    """Each key must be spelt as it is here, and in no other way beside that."""
    for key in keys:
        if not isinstance(value, dict) or key not in value:
            return _ABSENT
        fields(value)
        value = value[key]
    return value
