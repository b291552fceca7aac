"""Read a policy's hidden files and canaries, once, as a run or a shared gateway starts."""

import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from sandbox_gateway.link.messages import Sought
from sandbox_policy.errors import printable
from sandbox_policy.extras import how_to_install
from sandbox_policy.logins import login_places
from sandbox_policy.paths import Pattern
from sandbox_policy.sealed import KeySource, Leaks, Policy
from sandbox_policy.units import format_size
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, store
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.leaks.values import LARGEST_FILE, SHORTEST, secrets_in, text_of

MOST_VALUES, MOST_FILES = 1000, 10_000
_SHAPES = "shapes-v1"

Say = Callable[[str], object]


def gather(policy: Policy, say: Say, hidden: bool = False) -> Sought:
    """`hidden`: a ceiling looks for the secrets of hidden files, whatever this policy says."""
    leaks = policy.network.leaks or Leaks(find=())
    for module in ("hyperscan", *["kingfisher_sdk"] * ("patterns" in leaks.find)):
        if not find_spec(module):
            raise SandboxError(
                f"network.leaks needs the Python module {module}, which is not installed",
                how_to_install("leaks"),
            )
    sought: Sought = {}
    if hidden or "hidden" in leaks.find:
        sought["hidden"] = _listed(_hidden(policy, say), "narrow filesystem.absent")
        if not sought["hidden"] and not leaks.canaries and "patterns" not in leaks.find:
            say("network.leaks has nothing to look for: no hidden file holds a secret")
    if leaks.canaries:
        values = (value for source in leaks.canaries for value in _canaries(policy, source))
        sought["canaries"] = _listed(values, "name fewer canaries")
    if "patterns" in leaks.find:
        from sandbox_runner.host.leaks.shapes import shapes  # noqa: PLC0415

        try:
            cache = store.directory(_SHAPES)
        except SandboxError:  # A pod's root is read-only.
            cache = None
        sought["patterns"] = shapes(cache)
    return sought


def _listed(values: Iterator[tuple[str, str]], fix: str) -> list[list[str]]:
    names: dict[str, str] = {}
    for name, value in values:
        names.setdefault(value.encode(errors="surrogateescape").hex(), printable(name))
        if len(names) > MOST_VALUES:
            cause = f"network.leaks takes {MOST_VALUES} values, and {printable(name)} is one more"
            raise SandboxError(cause, fix)
    return [[name, value] for value, name in names.items()]


def _hidden(policy: Policy, say: Say) -> Iterator[tuple[str, str]]:
    unread: list[str] = []
    for count, path in enumerate(_hidden_files(policy, unread.append)):
        if count == MOST_FILES:
            cause = f"network.leaks reads {MOST_FILES} hidden files, and there are more"
            raise SandboxError(cause, "narrow filesystem.absent, or take `hidden` out of `find`")
        if (text := _read(path)) is None:
            unread.append(path)
        else:
            yield from ((f"{path}:{line}", value) for line, value in secrets_in(text))
    if unread:
        more = f" and {len(unread) - 1} more" if unread[1:] else ""
        say(
            f"network.leaks did not read {printable(unread[0])}{more}: it reads text of up to"
            f" {format_size(LARGEST_FILE)}, and follows no link that a sandbox could have made"
        )


def _hidden_files(policy: Policy, unread: Say) -> Iterator[str]:
    grants = Grants(policy)
    patterns = [Pattern(entry) for entry in policy.filesystem.absent]
    tops = [*grants.rights, *(os.path.realpath(each.source) for each in policy.filesystem.mounts)]
    todo = [pattern.base for pattern in patterns if not pattern.parts]
    todo += paths.search([pattern for pattern in patterns if pattern.parts], tops, lambda _: None)
    todo += [key.file for key in policy.keys if key.file]
    todo += [place for key in policy.keys for place in login_places(key)]
    todo.sort(reverse=True)
    seen = set()
    while todo:
        found = paths.resolve(path := todo.pop())
        if found.path in seen or not os.path.lexists(found.path):
            continue
        if grants.planted(found):  # Or the command could test its guesses at any file of the host.
            unread(path)
            continue
        seen.add(found.path)
        if paths.is_directory(found.path):
            for prefix, _, entries in paths.walk(found.path, unread):
                todo += sorted((prefix + entry.name for entry in entries), reverse=True)
                break
        elif os.path.isfile(found.path):
            yield found.path


def _read(path: str) -> str | None:
    try:
        with open(paths.open_file(path), "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError:
        return None
    return text_of(data) if len(data) <= LARGEST_FILE else None


def _canaries(policy: Policy, source: KeySource) -> Iterator[tuple[str, str]]:
    if source.file:
        where, found = source.file, paths.resolve(source.file)
        text = None if found.links and Grants(policy).planted(found) else _read(found.path)
        fix = "name a text file, with one value on each line, by its real path"
    else:
        where, text = f"${source.env}", os.environ.get(source.env or "")
        fix = f"export {source.env}"
    if not (text and text.strip()):
        raise SandboxError(f"the canary {where} of network.leaks is empty, or cannot be read", fix)
    for number, line in enumerate(text.split("\n"), 1):
        name = f"the canary {where}:{number}" if source.file else f"the canary {where}"
        if 0 < len(line := line.strip()) < SHORTEST:
            cause = f"{name} is under {SHORTEST} characters, so honest requests would hold it"
            raise SandboxError(cause, "use a longer one")
        if line:
            yield name, line
