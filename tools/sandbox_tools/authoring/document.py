"""Policy files as plain data with comments: reading, merging and writing them.

Every value goes through the YAML emitter and every comment through `printable`, so no text can
break out of its line and become policy.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from textwrap import indent
from typing import Any, Self

import yaml

from sandbox_policy.errors import printable
from sandbox_policy.load.document import Document as Source
from sandbox_policy.load.loader import DOMAINS

Document = dict[str, Any]

_WIDTH = 100


class Noted(str):
    """A key or list item with a comment."""

    note: str

    def __new__(cls, text: str, note: str = "") -> Self:
        self = super().__new__(cls, text)
        self.note = note
        return self


def read(text: str) -> Document:
    """Parse YAML, keeping the comments above or after each key and list item."""
    lines = text.splitlines()

    def noted(node: yaml.ScalarNode, tail: yaml.Node) -> Noted:
        row = node.start_mark.line
        if lines[row][: node.start_mark.column].strip(" -"):  # Inside a flow collection.
            return Noted(node.value)
        notes = []
        if tail.end_mark.line == row and "#" in (rest := lines[row][tail.end_mark.column :]):
            notes.append(rest.partition("#")[2].strip())
        while row and lines[row - 1].lstrip().startswith("#"):
            row -= 1
            notes.insert(0, lines[row].lstrip("# "))
        return Noted(node.value, " ".join(notes))

    def convert(node: yaml.Node | None, value: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {noted(k, v): convert(v, value[k.value]) for k, v in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [
                noted(child, child) if isinstance(item, str) else convert(child, item)
                for child, item in zip(node.value, value, strict=True)
            ]
        return value

    return dict(convert(Source(text, "preset").root, yaml.safe_load(text)))


def blank(**domains: Document) -> Document:
    """A policy that allows only what `domains` do."""
    return {"version": 1} | {name: domains.get(name, {}) for name in DOMAINS}


def merge(into: Document, other: Document) -> None:
    """Join lists without repeats and maps key by key. Any other value stays as it was first set.

    A word, as in `daemons: allow`, stands for all that a map in its place could list.
    """
    for key, value in other.items():
        if isinstance(value, dict):
            if isinstance(into.setdefault(key, {}), dict):
                merge(into[key], value)
        elif isinstance(value, list):
            items = into.setdefault(key, [])
            distinct: dict[str, Any] = {}
            for item in items + value:
                distinct.setdefault(repr(item), item)
            items[:] = distinct.values()
        elif key not in into or isinstance(into[key], dict):
            into[key] = value


def write(document: Document, header: str = "") -> str:
    """The YAML text of a policy, under `header` as a comment."""
    blocks = ["\n".join(map(_comment, header.split("\n")))] if header else []
    blocks += ["\n".join(_lines({key: value})) for key, value in document.items()]
    return "\n\n".join(blocks) + "\n"


def _comment(text: str) -> str:
    return f"# {printable(text)}".rstrip()


def _lines(block: Document | list[Any]) -> Iterator[str]:
    if isinstance(block, list):
        for value in block:
            if isinstance(value, dict) and value:
                first, *rest = _lines({str(k): v for k, v in value.items()})
                yield f"- {first}"
                yield from (f"  {line}" for line in rest)
            else:
                yield from _commented(f"- {_dump(value)}", value)
        return
    for key, value in block.items():
        if value and isinstance(value, dict | list) and (key == "rules" or not _is_short(value)):
            yield from _commented(f"{key}:", key)
            yield from (f"  {line}" for line in _lines(value))
        else:
            yield from _commented(f"{key}: {_dump(value)}", key)


def _commented(line: str, owner: object) -> Iterator[str]:
    note = _comment(owner.note) if isinstance(owner, Noted) and owner.note else ""
    if note and len(line) + len(note) > _WIDTH - 6:
        yield from (note, line)
    else:
        yield f"{line}  {note}".rstrip()


def _is_short(value: Document | list[Any]) -> bool:
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    plain = not any(isinstance(p, dict | list) or getattr(p, "note", "") for p in parts)
    return plain and len(_dump(value)) < _WIDTH - 20


def _dump(value: Any) -> str:
    """A value on one line."""
    if isinstance(value, str) and not value.isprintable():
        return json.dumps(value)
    plain = json.loads(json.dumps(value))  # The safe emitter does not know `Noted`.
    flow = isinstance(value, dict | list)
    text: str = yaml.safe_dump(plain, default_flow_style=flow, width=math.inf, sort_keys=False)
    return text.partition("\n")[0]


def add_rules(text: str, rules: list[Noted]) -> str:
    """A policy's text with `rules` after its own, and all else as written."""
    source = Source(text, "policy")
    network = source.data.get("network") or {}  # A base may be the one to state it.
    network = network | {"rules": [*(network.get("rules") or []), *rules]}
    expected = source.data | {"network": network}
    with contextlib.suppress(LookupError, ValueError):
        edited = _splice(text.rstrip("\n") + "\n", {"network": {"rules": rules}}, expected)
        if Source(edited, "policy").data == expected:
            return edited
    # JSON, or YAML laid out in a way that has no place for new lines.
    with contextlib.suppress(ValueError):
        expected = json.loads(text) | {"network": network}  # Keeps its numbers unquoted.
    return write(expected)


def _splice(text: str, added: Any, whole: Any) -> str:
    """Goes down the keys of `added`. A block grows by that, and any other value becomes `whole`."""
    node: Any = Source(text, "policy").root
    column = 0
    while isinstance(node, yaml.MappingNode) and (not node.flow_style or not column):
        (key,) = added
        if not (pairs := [pair for pair in node.value if pair[0].value == key]):
            break
        (name, node), added, whole = pairs[0], added[key], whole[key]
        column = name.start_mark.column + 2
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        head, tail = text[: node.start_mark.index].rstrip(" "), text[node.end_mark.index :]
        return head + indent("\n".join(["", *_lines(whole)]), " " * column) + tail
    first = node.value[0][0] if isinstance(node, yaml.MappingNode) else node.value[0]
    line = text.splitlines()[first.start_mark.line]
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    at, margin = text.index("\n", node.end_mark.index), line.removesuffix(line.lstrip())
    return text[:at] + indent("\n".join(["", *_lines(added)]), margin) + text[at:]
