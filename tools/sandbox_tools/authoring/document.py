"""Policy files as plain data with comments: reading, merging and writing them.

Every value goes through the YAML emitter and every comment through `printable`, so no text can
break out of its line and become policy.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any, Self

import yaml

from sandbox_policy.errors import PolicyError, printable
from sandbox_policy.load import document as source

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

    def convert(node: yaml.Node, value: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {noted(k, v): convert(v, value[k.value]) for k, v in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [
                noted(child, child) if isinstance(item, str) else convert(child, item)
                for child, item in zip(node.value, value, strict=True)
            ]
        return value

    return dict(convert(_root(text), yaml.safe_load(text)))


def _root(text: str) -> yaml.Node:
    root = yaml.compose(text, yaml.CBaseLoader)
    assert root is not None
    return root


def merge(into: Document, other: Document) -> None:
    """Join lists without repeats and maps key by key. Any other value stays as it was first set."""
    for key, value in other.items():
        if isinstance(value, dict):
            merge(into.setdefault(key, {}), value)
        elif isinstance(value, list):
            items = into.setdefault(key, [])
            items.extend(item for item in value if item not in items)
        else:
            into.setdefault(key, value)


def write(document: Document, header: str = "") -> str:
    """The YAML text of a policy, under `header` as a comment."""
    blocks = ["\n".join(comment(line) for line in header.split("\n"))] if header else []
    blocks += ["\n".join(_mapping({key: value})) for key, value in document.items()]
    return "\n\n".join(blocks) + "\n"


def comment(text: str) -> str:
    return f"# {printable(text)}".rstrip()


def items(values: list[Any]) -> Iterator[str]:
    """The lines of a block list."""
    for value in values:
        if isinstance(value, dict) and value:
            first, *rest = _mapping({str(k): v for k, v in value.items()})
            yield f"- {first}"
            yield from (f"  {line}" for line in rest)
        else:
            yield from _commented("- " + _scalar(value), value)


def _mapping(mapping: Document) -> Iterator[str]:
    for key, value in mapping.items():
        if not isinstance(value, dict | list):
            yield from _commented(f"{key}: {_scalar(value)}", key)
        elif not value or (key != "rules" and _is_short(value)):
            yield from _commented(f"{key}: {_flow(value)}", key)
        else:
            yield from _commented(f"{key}:", key)
            body = _mapping(value) if isinstance(value, dict) else items(value)
            yield from (f"  {line}" for line in body)


def _commented(line: str, owner: object) -> Iterator[str]:
    note = comment(owner.note) if isinstance(owner, Noted) and owner.note else ""
    if note and len(line) + len(note) > _WIDTH - 6:
        yield from (note, line)
    else:
        yield f"{line}  {note}".rstrip()


def _is_short(value: Document | list[Any]) -> bool:
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    plain = not any(isinstance(p, dict | list) or getattr(p, "note", "") for p in parts)
    return plain and len(_flow(value)) < _WIDTH - 20


def _flow(value: Any) -> str:
    return _dump(value, flow=True)


def _scalar(value: Any) -> str:
    if isinstance(value, str) and not value.isprintable():
        return json.dumps(value)
    return _dump([value], flow=False).removeprefix("- ")


def _dump(value: Any, *, flow: bool) -> str:
    plain = json.loads(json.dumps(value))  # The safe emitter does not know `Noted`.
    text: str = yaml.safe_dump(plain, default_flow_style=flow, width=math.inf, sort_keys=False)
    return text.strip()


def append(text: str, domain: str, key: str, values: list[Any]) -> str:
    """A policy's text with `values` added to the list `domain.key`, and all else as written."""
    expected = _data(text)
    expected[domain] = dict(expected[domain] or {})
    expected[domain][key] = [*(expected[domain].get(key) or []), *values]
    try:
        edited = _splice(text, domain, key, values)
        if _data(edited) == expected:
            return edited
    except (LookupError, ValueError, yaml.YAMLError, PolicyError):
        pass
    # JSON, or YAML laid out in a way that has no place for new lines.
    with contextlib.suppress(ValueError):
        expected = json.loads(text) | {domain: expected[domain]}  # Keeps its numbers unquoted.
    return write(expected)


def _data(text: str) -> Any:
    """As the loader reads it, with every scalar as text."""
    return source.Document(text, "policy").data


def _splice(text: str, domain: str, key: str, values: list[Any]) -> str:
    def child(node: yaml.Node, name: str) -> tuple[yaml.Node, yaml.Node]:
        return {k.value: (k, v) for k, v in node.value}[name]

    def block(lines: Iterator[str], column: int) -> str:
        return "".join(f"\n{' ' * column}{line}" for line in lines)

    def after(node: yaml.Node) -> int:
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return text.index("\n", node.end_mark.index)

    def replaced(name: yaml.Node, node: yaml.Node, lines: Iterator[str]) -> str:
        head, tail = text[: node.start_mark.index].rstrip(" "), text[node.end_mark.index :]
        return head + block(lines, name.start_mark.column + 2) + tail

    text = text.rstrip("\n") + "\n"
    name, section = child(_root(text), domain)
    if not isinstance(section, yaml.MappingNode) or section.flow_style:
        old = _data(text)[domain] or {}
        return replaced(name, section, _mapping({**old, key: [*(old.get(key) or []), *values]}))
    if key not in [k.value for k, _ in section.value]:
        at = after(section)
        return text[:at] + block(_mapping({key: values}), section.start_mark.column) + text[at:]
    name, listed = child(section, key)
    if not isinstance(listed, yaml.SequenceNode) or listed.flow_style:
        return replaced(name, listed, items([*(_data(text)[domain][key] or []), *values]))
    at = after(listed)
    column = text.splitlines()[listed.value[0].start_mark.line].index("-")
    return text[:at] + block(items(values), column) + text[at:]
