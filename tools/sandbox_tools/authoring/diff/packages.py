"""The packages that `age=` or `lock=` kept out, and no longer do."""

from collections.abc import Iterator
from functools import cache

from sandbox_gateway.inspect.packages.dates import python_indexes
from sandbox_policy.options import format_age
from sandbox_policy.rules import Rule
from sandbox_policy.sealed import Policy
from sandbox_tools.authoring.diff.widening import Widening


class Packages:
    """`looser` is asked about each two rules that decide one request, and fills `added`."""

    def __init__(self, old: Policy, new: Policy) -> None:
        self._old, self._new = old, new
        self.added: dict[Widening, None] = {}
        self.looser = cache(lambda was, now: tuple(self._looser(was, now)))

    def _looser(self, was: Rule | None, now: Rule | None) -> Iterator[str]:
        if was and was.age:
            if not (now and now.age):
                yield "with no age= check"
            else:
                if now.age < was.age:
                    yield f"with a release only {format_age(now.age)} old"
                added = set(python_indexes(self._new)) - set(python_indexes(self._old))
                yield from (f"with dates from {index}" for index in sorted(added))
        if was and was.lock:
            if now and now.lock:
                places = f"not in {' or '.join(was.lock)}", f"in {' or '.join(now.lock)}"
                for file in _added(_files(self._old, was), _files(self._new, now)):
                    self.added[Widening("network.rules", f"download {file}", *places)] = None
            else:
                yield "with no lock= check"


def _files(policy: Policy, rule: Rule) -> dict[str, set[str]]:
    files: dict[str, set[str]] = {}
    for name, key, hashes in policy.network.locked:
        if name in rule.lock:
            files.setdefault(key, set()).update(hashes.split())
    return files


def _added(old: dict[str, set[str]], new: dict[str, set[str]]) -> Iterator[str]:
    for key, hashes in new.items():
        if key not in old:
            yield key
        elif old[key] and not (hashes and hashes <= old[key]):
            yield f"other content for {key}"
