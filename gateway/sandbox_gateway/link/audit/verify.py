"""Find edited, dropped and reordered lines in an audit log."""

import bisect
import os
import re
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

from sandbox_gateway.link.audit.reader import MOST_NAMED, is_unfinished, parse_event, read_lines
from sandbox_policy.errors import PolicyError

if TYPE_CHECKING:
    from sandbox_gateway.link.audit.signing import Checker

_HASH_FIELD = b',"hash":"'
_MOST_FAULTS = 1000
_ROTATED = ": name that too, or add --rotated"
# A signature covers what came before its record, so the record itself may say nothing more.
_BARE_CLOSE = re.compile(
    rb'{"v":1,"time":"[\d:T.-]{23}Z","sandbox":"[\w.-]{1,64}","policy":"[0-9a-f]{64}",'
    rb'"domain":"audit","decision":"allow","reason":"log closed","kind":"close",'
    rb'(?:"chains":\[(?:"[0-9a-f]{64}",?)+\],)?"signature":"[0-9a-f]{128}",'
    rb'"writer":"[0-9a-f]{12}","seq":\d+,"at":\d{1,19},"hash":"[0-9a-f]{64}"}\n'
).fullmatch


class Fault(NamedTuple):
    line: int | None  # Counted through all the files.
    cause: str


class Verdict(NamedTuple):
    events: int
    closing: list[str]  # The closing hashes that no other chain vouches for: the printed ones.
    unclosed: int
    faults: list[Fault]
    breaks: list[int]  # The last lines of chains that broke off, for which another vouches.
    files: Sequence[tuple[int, str]] = ()  # Each with the count of the lines before it.
    elsewhere: int = 0  # Chains that begin or end in a file that was not given.

    def place(self, line: int | None) -> str:
        before, path = self.files[bisect.bisect_left(self.files, (line or 1, "")) - 1]
        return f"{path}:{line - before}" if line else self.files[-1][1]


class _Chain(NamedTuple):
    hash: str = ""
    seq: int = -1
    line: int = 0
    closed: bool = False
    leaves: bool = False  # Its last line says that it goes on in another file.
    whose: tuple[str, str] | None = None  # That line's sandbox and policy.


def verify(
    *paths: str | os.PathLike[str],
    expect: Collection[str] = (),
    live: bool = False,
    excerpt: bool = False,
    rotated: bool = False,
    signed: "Checker | None" = None,
) -> Verdict:
    """Check a log against itself, and against the closing hashes in `expect`.

    `live` accepts chains that have not closed yet. `excerpt` accepts whole chains that were
    copied out of a longer log, so that their lines no longer stand where they were written.
    `rotated` accepts chains that reach into files before or after `paths`, which are in order.
    With `signed`, each closing record that no other vouches for needs a good signature.
    """
    chains: dict[str, _Chain] = {}
    vouched: dict[str, int] = {}
    faults: list[Fault] = []
    files: list[tuple[int, str]] = []
    unsigned: dict[str, int] = {}
    elsewhere: set[str] = set()
    number = events = 0
    for number, start, line in _lines(paths, files):
        if len(faults) >= (_MOST_FAULTS if events else MOST_NAMED):
            faults.insert(0, Fault(number, "there are too many faults to check from here on"))
            return Verdict(events, [], 0, faults, [], files)
        if live and is_unfinished(line):
            continue
        try:
            event = parse_event(line)
        except PolicyError as error:
            faults.append(Fault(number, error.cause))
            continue
        writer, seq, at, stated = map(event.get, ("writer", "seq", "at", "hash"))
        if not (
            isinstance(writer, str)
            and isinstance(stated, str)
            and isinstance(seq, int)
            and isinstance(at, int)
        ):
            faults.append(Fault(number, "this event belongs to no hash chain"))
            continue
        events += 1
        chain = chains.get(writer, _Chain())
        if writer not in chains and isinstance(previous := event.get("previous"), str):
            chain = _Chain(previous, seq - 1)
            elsewhere.add(writer)
            if not rotated:
                faults.append(Fault(number, f"this chain began in an earlier file{_ROTATED}"))
        cause = _break_in(chain, line, seq, stated)
        # After any other fault every later offset is off, which would say nothing new.
        if not (cause or faults or excerpt) and start < at:
            cause = "this line was written further on: lines before it were dropped or moved"
        if cause:
            faults.append(Fault(number, cause))
        closed = event.get("kind") == "close"
        leaves = event.get("kind") == "rotate" and "previous" not in event
        whose = event["sandbox"], event["policy"]
        chains[writer] = _Chain(stated, seq, number, closed, leaves, whose)
        if closed:
            others = list(map(str, event["chains"])) if type(event.get("chains")) is list else []
            vouched.update(dict.fromkeys(others, number))
            bare = _BARE_CLOSE(line) and chain.whose in (None, whose)
            if signed and not (bare and signed(chain.hash, others, str(event.get("signature")))):
                unsigned[stated] = number

    closing = dict.fromkeys(chain.hash for chain in chains.values() if chain.closed)
    broken = {c.hash: c.line for c in chains.values() if not c.closed and c.hash in vouched}
    unclosed = [c for c in chains.values() if not (c.closed or c.leaves or c.hash in broken)]
    for writer, chain in chains.items():
        if chain.leaves:
            elsewhere.add(writer)
            if not (rotated or live):
                faults.append(Fault(chain.line, f"this chain goes on in a later file{_ROTATED}"))
    if not live:
        cause = (
            "this writer has no closing record: its tail was cut, or it was killed or still runs"
        )
        faults += [Fault(chain.line, cause) for chain in unclosed]
        if not number:
            faults.append(Fault(None, "the log is empty"))
    faults += [
        Fault(number, f"the chain that closed with {last} is missing or was rewritten")
        for last, number in vouched.items()
        if last not in closing and last not in broken
    ]
    faults += [
        Fault(None, f"no chain closes with {last}") for last in expect if last not in closing
    ]
    printed = [last for last in closing if last not in vouched]
    cause = "this closing record was not signed with that key, or was changed since"
    faults += [Fault(unsigned[last], cause) for last in printed if last in unsigned]
    breaks = list(broken.values())
    return Verdict(events, printed, len(unclosed), faults, breaks, files, len(elsewhere))


def _lines(
    paths: Sequence[str | os.PathLike[str]], files: list[tuple[int, str]]
) -> Iterator[tuple[int, int, bytes]]:
    """Each line with its number in all, and its offset in its own file."""
    before = 0
    for path in paths:
        files.append((before, os.fspath(path)))
        number = offset = 0
        for number, line in read_lines(path):
            yield before + number, offset, line
            offset += len(line)
        before += number


def _break_in(chain: _Chain, line: bytes, seq: int, stated: str) -> str | None:
    if chain.closed:
        return "this line follows its writer's closing record"
    if seq > chain.seq + 1:
        return f"{seq - chain.seq - 1} line(s) before this one were dropped or moved"
    if seq <= chain.seq:
        return "this line is repeated, or belongs further up"
    body = line.rpartition(_HASH_FIELD)[0]
    digest = sha256(chain.hash.encode(errors="replace") + body).hexdigest()
    if line != body + _HASH_FIELD + digest.encode() + b'"}\n' or digest != stated:
        return "this line was edited: its hash does not match"
    return None
