"""The options of a rule, `name=value`. A new one is a field of `Rule` and a row of `OPTIONS`."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sandbox_policy.errors import PolicyError
from sandbox_policy.units import format_duration, format_size, parse_duration, parse_size

_LONGEST = _DAY = 24 * 3600
_MOST_SENT = 1 << 50  # Valkey's scripts count in floating point.
_MARK = re.compile(r"[a-z][a-z0-9_-]{0,31}").fullmatch


class Option(NamedTuple):
    field: str  # Of `Rule`. It is false while the option is not set.
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = ",".join
    reads_body: bool = False  # A body has one format, and WebSocket messages have none of them.


def _names(text: str) -> tuple[str, ...]:
    if not all(names := text.split(",")):
        raise PolicyError(
            f"an empty name in {text!r} is not an option's value", "join the names with one comma"
        )
    return tuple(sorted(set(names)))


def _marks(text: str) -> tuple[str, ...]:
    names = _names(text.lower())
    if not all(map(_MARK, names)):
        raise PolicyError(
            f"{text!r} is not a mark's name",
            "write a short word of letters, digits, - and _, like web",
        )
    return names


def _listed(text: str) -> str:
    if text.lower() != "allowed":
        raise PolicyError(f"`list={text}` is not known", "write list=allowed to hide refused tools")
    return "allowed"


def _seconds(text: str) -> int:
    seconds = parse_duration(text)
    if not 1 <= seconds <= _LONGEST or seconds % 1:
        raise PolicyError(
            f"`for={text}` is not a whole number of seconds from 1s to 24h",
            "write it like for=30m, or leave it out to be asked about each request",
        )
    return int(seconds)


def parse_send(text: str) -> int:
    size = parse_size(text)
    if not 1 <= size <= _MOST_SENT:
        raise PolicyError(
            f"`send={text}` is not a size from 1 byte to {format_size(_MOST_SENT)}",
            "write it like send=64KiB; to let nothing out, allow nothing",
        )
    return size


def _age(text: str) -> int:
    seconds = parse_duration(text)
    if not 60 <= seconds <= 3650 * _DAY or seconds % 60 or text[-1].isdigit():
        raise PolicyError(f"`age={text}` is not a time from 1m to 3650d", "write it like age=7d")
    return int(seconds)


def format_age(seconds: int) -> str:
    return format_duration(seconds) if seconds % _DAY else f"{seconds // _DAY}d"


# In the order in which a rule is printed, and so sealed.
OPTIONS = {
    "tools": Option("tools", _names, reads_body=True),
    "args": Option("args", _names),
    "list": Option("listed", _listed, str),
    "refs": Option("refs", _names, reads_body=True),
    "graphql": Option("graphql", _names, reads_body=True),
    "age": Option("age", _age, format_age),
    "lock": Option("lock", _names),
    "marks": Option("marks", _marks),
    "send": Option("send", parse_send, format_size),
    "ask-after": Option("ask_after", _marks),
    "for": Option("lasts", _seconds, format_duration),
}


def show_options(fields: dict[str, Any]) -> str:
    """Given a rule's fields. Each option has a space before it."""
    named = ((name, option, fields[option.field]) for name, option in OPTIONS.items())
    return "".join(f" {name}={option.show(value)}" for name, option, value in named if value)


def parse_options(words: Sequence[str], action: str, methods: Iterable[str]) -> dict[str, Any]:
    """The fields that `words` set."""
    found: dict[str, Any] = {}
    for word in words:
        name, _, text = word.partition("=")
        option = OPTIONS.get(name := name.lower())
        if option is None or not text.isprintable():
            known = ", ".join(f"{each}=" for each in OPTIONS)
            raise PolicyError(
                f"{word!r} is not an option",
                f"after the path only {known} may follow; write a space as %20, and 1 MiB as 1MiB",
            )
        if action not in ("allow", "ask") and name != "for":
            raise PolicyError(
                f"`{name}=` narrows what is allowed, so it cannot go with {action}",
                "list what is allowed on an allow rule",
            )
        if option.reads_body and any(o.reads_body and o.field in found for o in OPTIONS.values()):
            raise PolicyError("a rule takes one option for its body", "join its values with commas")
        if option.field in found:
            raise PolicyError(f"the rule has `{name}=` twice", "keep one")
        if (option.reads_body or name in ("age", "lock")) and "WS" in methods:
            raise PolicyError(
                f"`{name}=` is not checked on WebSocket messages", "take WS out of this rule"
            )
        found[option.field] = option.parse(text)
    if "tools" not in found and ("args" in found or "listed" in found):
        raise PolicyError("`args=` and `list=` go with `tools=`", "name them, or write tools=*")
    if "args" in found:
        from sandbox_policy.arguments import check_bounds  # noqa: PLC0415

        check_bounds(found["args"], found["tools"])
    if "lasts" in found and action != "ask" and "ask_after" not in found:
        raise PolicyError("`for=` is how long a yes lasts, so it goes with ask", "write `-> ask`")
    if "ask_after" in found and action == "ask":
        raise PolicyError(
            "this rule always asks, so `ask-after=` would change nothing", "write `-> allow`"
        )
    return found
