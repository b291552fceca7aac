"""Many patterns run side by side, so that each segment or label is read once, however many."""

from collections.abc import Iterable, Iterator, Sequence

from sandbox_policy.readings import fold
from sandbox_policy.wildcards import GAP, STAR, Parts, fits, host_parts, uncased


class Node:
    """Where some patterns have got to. `at` and `below` number those that end here."""

    __slots__ = ("at", "below", "children", "gap", "globs", "repeats", "star")

    def __init__(self, repeats: bool = False) -> None:
        self.repeats = repeats
        self.children: dict[str, Node] = {}
        self.globs: _Globs | None = None
        self.star: Node | None = None
        self.gap: Node | None = None
        self.at: list[int] = []
        self.below: list[int] = []  # These cover whatever follows, too.

    def add(self, parts: Parts) -> "Node":
        """The node at which `parts` end."""
        node = self
        for part in parts:
            if part is None:
                node.star = node = node.star or Node()
            elif part == GAP:
                if not node.repeats:
                    node.gap = node = node.gap or Node(repeats=True)
            elif STAR in part:
                node.globs = node.globs or _Globs()
                node = node.globs.add(part)
            else:
                node = node.children.get(part) or node.children.setdefault(part, Node())
        return node


class _Globs:
    """Parts with a star, filed by their start, their end and their longest run between those."""

    def __init__(self) -> None:
        self._sizes: set[tuple[int, int]] = set()
        self._run_sizes: set[int] = set()
        self._filed: dict[tuple[str, str], dict[str, dict[str, Node]]] = {}

    def add(self, part: str) -> Node:
        first, *middle, last = part.split(STAR)
        run = max(middle, key=len, default="")
        self._sizes.add((len(first), len(last)))
        self._run_sizes.add(len(run))
        alike = self._filed.setdefault((first, last), {}).setdefault(run, {})
        return alike.setdefault(part, Node())

    def matching(self, text: str) -> Iterator[Node]:
        size = len(text)
        for first, last in self._sizes:
            if first + last <= size and (
                by_run := self._filed.get((text[:first], text[size - last :]))
            ):
                runs: Iterable[str] = by_run
                if len(by_run) > size:
                    runs = {text[n : n + k] for k in self._run_sizes for n in range(size)}
                for run in runs:
                    for part, node in by_run.get(run, {}).items():
                        if fits(part, text):
                            yield node


def start(roots: Iterable[Node]) -> set[Node]:
    """Those nodes, and the gaps after them, which may be empty."""
    live = set(roots)
    live.update([node.gap for node in live if node.gap])
    return live


def step(live: Iterable[Node], text: str, loose: bool = False) -> set[Node]:
    """Where one more part leads. `loose` is for patterns that went through `fold_part`."""
    key = fold(text) if loose else text
    found = []
    for node in live:
        if node.repeats:
            found.append(node)
        if node.star:
            found.append(node.star)
        if child := node.children.get(key):
            found.append(child)
        if node.globs:
            for spelling in {key, uncased(text)} if loose else (key,):
                found += node.globs.matching(spelling)
    return start(found)


def run(roots: Iterable[Node], texts: Sequence[str], loose: bool = False) -> set[int]:
    """The numbers of the patterns that match."""
    live = start(roots)
    passed = set(live)
    for text in texts:
        if not live:
            break
        live = step(live, text, loose)
        passed |= live
    return {n for node in passed for n in node.below} | {n for node in live for n in node.at}


class Hosts:
    """Names and patterns of hosts, other than the `*` of any host."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns, self._root = list(set(patterns)), Node()
        for number, pattern in enumerate(self._patterns):
            self._root.add(host_parts(pattern)).at.append(number)

    def covering(self, host: str) -> list[str]:
        return [self._patterns[n] for n in run([self._root], host.split(".")[::-1])]
