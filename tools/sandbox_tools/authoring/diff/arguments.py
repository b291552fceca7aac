"""What an MCP rule lets through, or shows, that another did not: `args=` and `list=`."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from sandbox_policy.arguments import bounds
from sandbox_policy.rules import Rule
from sandbox_tools.authoring.globs import classes


def looser(was: Rule | None, now: Rule | None) -> Iterator[str]:
    if not (was and now and was.tools and now.tools):  # With no `tools=`, that says it all.
        return
    if was.listed and not now.listed:
        yield "with refused tools in the list"
    old, new = bounds(was.args), bounds(now.args)
    for bound in old:
        rivals = [other for other in new if other.name == bound.name]
        for allowed in now.tools:
            named = list({allowed, bound.tool, *(rival.tool for rival in rivals)})
            for matched, tool in classes(named).items():
                if matched >= {allowed, bound.tool}:
                    limits = [rival.values for rival in rivals if rival.tool in matched]
                    if not limits:
                        yield f"with any {bound.name} for the tool {tool}"
                    elif (value := _beyond(bound.values, limits)) is not None:
                        yield f"with {bound.name}={value!r} for the tool {tool}"


def _beyond(old: tuple[str, ...], limits: list[tuple[str, ...]]) -> str | None:
    """A value that each of `limits` has, and `old` has not."""
    if old in limits:
        return None
    for value in (*classes(sorted(set(old).union(*limits))).values(), ""):
        had, *has = (any(fnmatchcase(value, g) for g in globs) for globs in (old, *limits))
        if all(has) and not had:
            return value
    return None
